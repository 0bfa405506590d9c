"""The result of a run that a stop has ended at a model request."""

from agents import AgentsException, MessageOutputItem, RunResult
from openai.types.responses import ResponseOutputMessage, ResponseOutputText


class RunStopped(AgentsException):
    """`Stopped` in a form on which the SDK notes what the run has done so far."""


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
