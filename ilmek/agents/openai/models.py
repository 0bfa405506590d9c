"""Model requests as steps."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, cast

from agents import Model, ModelBehaviorError, ModelResponse, Usage
from agents.items import TResponseStreamEvent
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import Response, ResponseCompletedEvent
from pydantic import TypeAdapter

from ilmek import Stopped
from ilmek.agents.openai.forwarding import forwarding, original_of
from ilmek.agents.openai.stopping import RunStopped
from ilmek.agents.recording import Recording

_USAGE = TypeAdapter(Usage)
_TOKEN_COUNTS = ("input_tokens", "input_tokens_details", "output_tokens", "output_tokens_details", "total_tokens")


class Requests:
    def __init__(
        self, recording: Recording, model: Model, shows_text: Callable[[], bool], cut_texts: list[str]
    ) -> None:
        self._recording, self._model, self._shows_text = recording, original_of(model), shows_text
        self._cut_texts = cut_texts

    def as_model(self) -> Model:
        return forwarding(self._model, get_response=self._get_response, stream_response=self._stream_response)

    async def _get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        recording = self._recording
        if recording.is_in_step:
            return await self._model.get_response(*args, **kwargs)

        async def request() -> object:
            return _dump(await (self._streamed if self._shows_text() else self._model.get_response)(*args, **kwargs))

        if recording.ctx.is_streamed and isinstance(items := kwargs.get("input"), list):
            show_results(recording, items)
        try:
            response = _load(await recording.request(request))
        except Stopped as stop:
            self._cut_texts.append(stop.text)
            raise RunStopped(str(stop)) from stop
        for item in response.output if recording.ctx.is_streamed else ():
            if item.type == "function_call":
                recording.show_call(item.call_id, item.name, parsed(item.arguments))
        return response

    async def _stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        """For a sub-agent that its caller streams. It gets the whole response as one event."""
        if self._recording.is_in_step:
            async for event in self._model.stream_response(*args, **kwargs):
                yield event
            return
        response = await self._get_response(*args, **kwargs)
        whole = Response.model_construct(id=response.response_id, usage=_USAGE.dump_python(response.usage))
        whole.output = response.output
        yield ResponseCompletedEvent(type="response.completed", response=whole, sequence_number=0)

    async def _streamed(self, *args: Any, **kwargs: Any) -> ModelResponse:
        done, response = [], None
        stream = cast(AsyncGenerator[TResponseStreamEvent], self._model.stream_response(*args, **kwargs))
        async with aclosing(stream) as events:
            async for event in events:
                if event.type == "response.output_text.delta":
                    self._recording.ctx.emit_token(event.delta)
                elif event.type == "response.output_item.done":
                    done.append(event.item)
                elif event.type == "response.completed":
                    response = event.response
                elif event.type == "response.failed" or event.type == "response.incomplete":
                    reason = event.response.error or event.response.incomplete_details
                    raise ModelBehaviorError(f"The model's stream ended with {event.type}: {reason}")
                elif event.type == "error":
                    raise ModelBehaviorError(f"The model's stream ended with an error: {event.message}")
        if response is None:
            raise ModelBehaviorError("The model's stream ended before its response was complete")
        counts = {name: value for name in _TOKEN_COUNTS if (value := getattr(response.usage, name, None)) is not None}
        return ModelResponse(response.output or done, Usage(requests=1, **counts), _id_of(response))


def _id_of(response: Response) -> str | None:
    return None if response.id == FAKE_RESPONSES_ID else response.id


def show_results(recording: Recording, items: list[Any]) -> None:
    """For calls that ended with no tool having run: refusals and handoffs."""
    for item in reversed(items):
        if isinstance(item, dict) and item.get("type") == "function_call_output":
            recording.show_result(item["call_id"], item["output"])
        elif isinstance(item, dict) and item.get("role") == "user":  # an earlier turn may have used the same id
            break


def parsed(arguments: str | None) -> Any:
    """What is no JSON stays text."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments


def _dump(response: ModelResponse) -> dict[str, Any]:
    """Only what the provider sent is kept, so that only that is sent back."""
    output = [
        item.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False) for item in response.output
    ]
    rest = {name: getattr(response, name) for name in ("response_id", "request_id", "raw_usage")}
    usage = _USAGE.dump_python(response.usage, mode="json", warnings=False)
    return {"output": output, "usage": usage, **{name: value for name, value in rest.items() if value is not None}}


def _load(record: dict[str, Any]) -> ModelResponse:
    """Items are built as the SDK's client builds them, without validation."""
    usage = _USAGE.validate_python(record["usage"])
    response = ModelResponse([], usage, record.get("response_id"), record.get("request_id"), record.get("raw_usage"))
    response.output = Response.model_construct(output=record["output"]).output
    return response
