"""The result of a run that a stop has ended at a model request."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from agents import AgentsException, MessageOutputItem, RunResult
from openai.types.responses import ResponseOutputMessage, ResponseOutputText

_raised: ContextVar[list["RunStopped"] | None] = ContextVar("ilmek_stops", default=None)


class RunStopped(AgentsException):
    """`Stopped` in a form on which the SDK notes what the run has done so far."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if (raised := _raised.get()) is not None:
            raised.append(self)


@contextmanager
def raising_stops() -> Iterator[None]:
    """For a sub-agent's tool. The SDK would turn its stop into text that asks the model to try again."""
    raised: list[RunStopped] = []
    token = _raised.set(raised)
    try:
        yield
    finally:
        _raised.reset(token)
    if raised:
        raise raised[0]


def result_so_far(stop: RunStopped, text: str) -> RunResult:
    data = stop.run_data
    assert data is not None
    agent, items = data.last_agent, list(data.new_items)
    if text.strip():  # providers refuse a blank message
        # It has no id, since a provider would look for the reasoning that went with it.
        content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
        message = ResponseOutputMessage.model_construct(type="message", role="assistant", content=content)
        items.append(MessageOutputItem(agent, message))
    return RunResult(
        data.input,
        items,
        data.raw_responses,
        text if agent.output_type in (None, str) else None,
        data.input_guardrail_results,
        data.output_guardrail_results,
        data.tool_input_guardrail_results,
        data.tool_output_guardrail_results,
        data.context_wrapper,
        agent,
    )
