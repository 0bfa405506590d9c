"""What providers demand of the history in a request, for each wire format."""

import json


def check_request(raw):
    """Fail where a provider would refuse it, and give the assistant's texts."""
    body, texts, unanswered = json.loads(raw), [], set()
    for kind, value in _responses(body["input"]) if "input" in body else _messages(body["messages"]):
        if kind == "call":
            unanswered.add(value)
        elif kind == "result":
            assert value in unanswered, f"{value} has a result and no call, or two results"
            unanswered.remove(value)
        else:
            assert not unanswered, f"{unanswered} have no result"
            assert value.strip(), "a message is blank"
            texts += [value] if kind == "assistant" else []
    assert not unanswered, f"{unanswered} have no result"
    return texts


def _text(role, content):
    if isinstance(content, str):
        return [(role, content)]
    return [(role, part["text"]) for part in content or () if "text" in part]


def _responses(items):
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind = item.get("type", "message")
        if kind == "reasoning":
            assert following.get("id", "").startswith(("msg_", "fc_")), "reasoning without what it led to"
        elif kind == "message":
            assert item.get("id", "msg_").startswith("msg_"), "a message with an id that the provider never gave"
            yield from _text(item["role"], item["content"])
        else:
            yield "result" if kind.endswith("_output") else "call", item["call_id"]


def _messages(messages):
    for message in messages:
        role, content = message["role"], message.get("content")
        assert content or message.get("tool_calls"), "a message is empty"
        blocks = content if isinstance(content, list) else ()
        yield from (("result", block["tool_use_id"]) for block in blocks if block["type"] == "tool_result")
        yield from [("result", message["tool_call_id"])] if role == "tool" else _text(role, content)
        yield from (("call", block["id"]) for block in blocks if block["type"] == "tool_use")
        yield from (("call", call["id"]) for call in message.get("tool_calls", ()))
