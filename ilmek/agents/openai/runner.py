"""Running an agent on copies of it whose models and tools are recorded, and turning its interruptions into pauses.

The SDK starts runs of its own, for `Agent.as_tool`, and so do guardrails. They all pass through its default runner, so
that is where the copies are put in. Outside `run_agent`, and inside a step, that runner changes nothing.
"""

import copy
import functools
import json
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from agents import Agent, Handoff, Model, RunConfig, RunHooks, RunResult, ToolApprovalItem
from agents.run import get_default_agent_runner, set_default_agent_runner

from ilmek import current_context
from ilmek.agents.approvals import Answers, ask, decision_of
from ilmek.agents.openai import internals
from ilmek.agents.openai.forwarding import forwarding, original_of
from ilmek.agents.openai.guardrails import with_recorded_verdicts
from ilmek.agents.openai.models import Requests, parsed, show_results
from ilmek.agents.openai.stopping import RunStopped, result_so_far
from ilmek.agents.openai.tools import Tools
from ilmek.agents.recording import NOT_RUN, Recording

_SESSION_METHODS = ("get_items", "add_items", "pop_item", "clear_session", "run_compaction")

_current: ContextVar["AgentRun | None"] = ContextVar("ilmek_agent_run", default=None)
_is_sub_agent: ContextVar[bool] = ContextVar("ilmek_sub_agent", default=False)


class AgentRun:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._tools = Tools(recording)
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}  # by the ids of both
        self._cut_texts: list[str] = []  # of the requests that a stop has cut short

    async def run(self, agent: Agent[Any], prompt: Any, options: dict[str, Any]) -> RunResult:
        given = options.get("run_config")
        async with AsyncExitStack() as stack:
            stack.enter_context(self.recording.running())
            stack.callback(_current.set, _current.get())
            _current.set(self)
            options = self.options(options)
            if given is None or (isinstance(given, dict) and "model_provider" not in given):
                stack.push_async_callback(options["run_config"].model_provider.aclose)
            run = functools.partial(_sdk_runner().run, self.copy_of(agent), **options)
            try:
                result: RunResult = await run(prompt)
                if result.interruptions:
                    result = await self._resolve(result, run)
            except RunStopped as stop:
                result = await self._end_early(stop, options.get("session"))
        self._show_results(result)
        internals.set_last_agent(result, self._original_of(result.last_agent))
        for item in result.new_items:
            for name in ("agent", "source_agent", "target_agent"):
                if (each := getattr(item, name, None)) is not None:
                    setattr(item, name, self._original_of(each))
        return result

    async def _resolve(self, result: RunResult, run: Callable[..., Any]) -> RunResult:
        """Each answer resumes the run, which then stops again for the calls that are still open."""
        asked: set[tuple[str, str]] = set()

        def questions() -> dict[tuple[str, str], Any]:
            new = {name: item for item in result.interruptions if (name := _name_of(item)) not in asked}
            asked.update(new)
            return {name: self._ask(item) for name, item in new.items()}

        async with self.recording.ctx.race(questions()) as race:
            async for name, answer in Answers(race):
                asked.remove(name)
                item = next((each for each in result.interruptions if _name_of(each) == name), None)
                if item is None:  # the sub-agent that asked has ended meanwhile
                    continue
                state, decision = result.to_state(), decision_of(answer)
                if not decision.approve:
                    state.reject(item, rejection_message=decision.reason or None)
                else:
                    state.approve(item)
                    if decision.args is not None:
                        self._tools.edits[*name, item.arguments or ""] = json.dumps(decision.args)
                with self.recording.running():
                    result = await run(state)
                self._show_results(result)
                if not result.interruptions:
                    break
                for new, question in questions().items():
                    race.add(new, question)
        while result.interruptions:  # a stop has closed their pauses
            state = result.to_state()
            for item in result.interruptions:
                state.reject(item, rejection_message=NOT_RUN)
            result = await run(state)
        return result

    async def _end_early(self, stop: RunStopped, session: Any) -> RunResult:
        result = result_so_far(stop, text := "".join(self._cut_texts))
        if session is not None and text.strip():  # the SDK has saved all that came before
            await session.add_items([result.new_items[-1].to_input_item()])
        return result

    def _ask(self, item: ToolApprovalItem) -> Any:
        raw = item.raw_item if isinstance(item.raw_item, dict) else item.raw_item.model_dump(exclude_unset=True)
        args = (
            parsed(raw["arguments"])
            if "arguments" in raw
            else {name: raw[name] for name in ("action", "operation", "input") if name in raw}
        )
        is_function = raw.get("type") == "function_call"
        return ask(self.recording, item.name or "", args, _name_of(item)[1], editable=is_function)

    def _show_results(self, result: RunResult) -> None:
        if self.recording.ctx.is_streamed:
            show_results(self.recording, [item.raw_item for item in result.new_items])

    def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self._copies:
            return self._copies[id(agent)][1]
        twin: Any = copy.copy(agent)
        self._copies[id(agent)] = self._copies[id(twin)] = agent, twin

        async def get_all_tools(context: Any) -> list[Any]:  # MCP servers add theirs here
            return [self._tools.recorded(tool) for tool in await type(agent).get_all_tools(twin, context)]

        twin.model, twin.get_all_tools = self._model(agent.model), get_all_tools
        twin.tools = [self._tools.recorded(tool) for tool in agent.tools]
        self._record_verdicts(twin, agent.name)
        twin.handoffs = [
            self._handoff(each) if isinstance(each, Handoff) else self.copy_of(each) for each in agent.handoffs
        ]
        return self._copies[id(agent)][1]

    def _record_verdicts(self, twin: Agent[Any] | RunConfig, *owner: str) -> None:
        twin.input_guardrails = with_recorded_verdicts(self.recording, twin.input_guardrails, "input", *owner)
        twin.output_guardrails = with_recorded_verdicts(self.recording, twin.output_guardrails, "output", *owner)

    def _original_of(self, agent: Agent[Any]) -> Agent[Any]:
        return self._copies.get(id(agent), (agent,))[0]

    def _handoff(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def invoke(context: Any, arguments: str) -> Agent[Any]:
            return self.copy_of(await handoff.on_invoke_handoff(context, arguments))

        twin = copy.copy(handoff)
        twin.on_invoke_handoff = invoke
        return twin

    def _model(self, model: Any) -> Any:
        """A name stays one, since the SDK chooses default settings by it."""
        if not isinstance(model, Model):
            return model
        return Requests(self.recording, model, self._shows_text, self._cut_texts).as_model()

    def _shows_text(self) -> bool:
        """A sub-agent's words are for its caller."""
        return self.recording.ctx.is_streamed and not self.recording.is_nested and not _is_sub_agent.get()

    def options(self, options: dict[str, Any]) -> dict[str, Any]:
        given = options.get("run_config") or {}
        config = RunConfig(**given) if isinstance(given, dict) else copy.copy(given)
        provider = original_of(config.model_provider)
        config.model = self._model(config.model)
        config.model_provider = forwarding(provider, get_model=lambda name: self._model(provider.get_model(name)))
        self._record_verdicts(config)
        options = options | {"run_config": config}
        if self.recording.ctx.is_streamed:
            options["hooks"] = self._hooks(options.get("hooks") or RunHooks())
        if (session := options.get("session")) is not None:
            methods = {name: self._session_step(session, name) for name in _SESSION_METHODS if hasattr(session, name)}
            options["session"] = forwarding(session, **methods)
        return options

    def _hooks(self, hooks: Any) -> Any:
        async def on_tool_end(context: Any, agent: Any, tool: Any, result: object) -> None:
            self.recording.show_result(getattr(context, "tool_call_id", ""), result)  # after its output guardrails
            await hooks.on_tool_end(context, agent, tool, result)

        return forwarding(hooks, on_tool_end=on_tool_end)

    def _session_step(self, session: object, name: str) -> Callable[..., Any]:
        """Or a replay would read what the first pass added, and add it again."""
        method = getattr(session, name)

        @functools.wraps(method)
        async def recorded(*args: Any, **kwargs: Any) -> Any:
            return await self.recording.step(("session", name), lambda: method(*args, **kwargs))

        return recorded

    @property
    def is_recording(self) -> bool:
        """Not inside a step, nor in the nodes of another graph that the agent's code runs."""
        return not self.recording.is_in_step and current_context() is self.recording.ctx


def _name_of(item: ToolApprovalItem) -> tuple[str, str]:
    return item.agent.name, item.call_id or ""


def _sdk_runner() -> Any:
    """Put ours in front of the default runner, and give the one behind it."""
    runner = get_default_agent_runner()
    if (inner := original_of(runner)) is not runner:
        return inner

    async def run(agent: Agent[Any], input: Any, **options: Any) -> Any:
        with _as_sub_agent(agent, options) as (agent, options):
            return await inner.run(agent, input, **options)

    def run_streamed(agent: Agent[Any], input: Any, **options: Any) -> Any:
        with _as_sub_agent(agent, options) as (agent, options):
            return inner.run_streamed(agent, input, **options)

    set_default_agent_runner(forwarding(inner, run=run, run_streamed=run_streamed))
    return inner


@contextmanager
def _as_sub_agent(agent: Agent[Any], options: dict[str, Any]) -> Iterator[tuple[Agent[Any], dict[str, Any]]]:
    outer = _current.get()
    if outer is None or not outer.is_recording:
        yield agent, options
        return
    token = _is_sub_agent.set(True)
    try:
        with outer.recording.within(agent.name):
            yield outer.copy_of(agent), outer.options(options)
    finally:
        _is_sub_agent.reset(token)
