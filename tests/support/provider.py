"""A model provider on the loopback address. It speaks OpenAI's two wire formats and Anthropic's, streamed or not.

A reply depends only on its request, so any process gets the same one. Each comes with reasoning and a signature, which
a real provider wants back.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

TOKENS_IN, TOKENS_OUT = 11, 7
THOUGHT = "Let me see… çok düşün"


class Asked(NamedTuple):
    tools: list[str]
    prompts: list[str]  # what the user has said
    results: dict[str, str]  # by call id, since the last prompt
    wants_json: bool


class Call(NamedTuple):
    id: str
    tool: str
    args: dict


class Reply(NamedTuple):
    text: str = ""
    calls: tuple[Call, ...] = ()
    status: int = 200
    held: threading.Event | None = None  # a stream waits for it after the first half of its text


class Provider(ThreadingHTTPServer):
    """`script(asked)` gives each `Reply`. `requests` has each body as it came."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.asked = script, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # some clients are killed
            super().handle_error(request, client_address)

    def take(self):
        """The bodies since the last call."""
        requests, self.requests = self.requests, []
        return requests


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw = self.rfile.read(length := int(self.headers["content-length"]))
        if len(raw) < length:
            return
        body = json.loads(raw)
        read, write, stream = _WIRES[self.path.partition("?")[0].rpartition("/")[2]]
        tools = [tool.get("function", tool).get("name") for tool in body.get("tools", ())]
        asked = Asked(tools, [], {}, "response_format" in body or "format" in body.get("text", {}))
        for call_id, text in read(body):
            if call_id is None:
                asked.prompts.append(text)
                asked.results.clear()
            else:
                asked.results[call_id] = text
        self.server.requests.append(raw)
        self.server.asked[:] = [asked]
        reply = self.server.script(asked)
        whole, kind = write(reply, f"{len(asked.prompts)}_{len(asked.results)}", body["model"]), "application/json"
        if reply.status != 200:
            text = json.dumps({"error": {"type": "api_error", "message": reply.text}})
        elif body.get("stream"):
            events = (f"event: {each.get('type', 'message')}\ndata: {json.dumps(each)}\n\n" for each in stream(whole))
            text, kind = "".join(events), "text/event-stream"
        else:
            text = json.dumps(whole)
        self.send_response(reply.status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        cut = text.index("\n\n", text.index(json.dumps(_pieces(reply.text)[0]))) + 2 if reply.held else 0
        if reply.held:
            self.wfile.write(text[:cut].encode())
            reply.held.wait(60)
        self.wfile.write(text[cut:].encode())

    def log_message(self, *args):
        pass


def _text(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _pieces(text):
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


# Chat completions, with what DeepSeek and Gemini add to them


def _read_chat(body):
    return [
        (each.get("tool_call_id"), _text(each["content"]))
        for each in body["messages"]
        if each["role"] in ("user", "tool")
    ]


def _write_chat(reply, number, model):
    message = {"role": "assistant", "content": reply.text or None, "reasoning_content": THOUGHT}
    if reply.calls:
        signature = {"extra_content": {"google": {"thought_signature": f"signed_{number}"}}}
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": tool, "arguments": json.dumps(args)}, **signature}
            for id, tool, args in reply.calls
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}
    usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT, "total_tokens": TOKENS_IN + TOKENS_OUT}
    head = {"id": f"chat_{number}", "object": "chat.completion", "created": 1_900_000_000, "model": model}
    return head | {"choices": [choice], "usage": usage}


def _stream_chat(whole):
    [choice], head = whole["choices"], whole | {"object": "chat.completion.chunk", "usage": None}
    message = choice["message"]
    deltas = [{"role": "assistant", "reasoning_content": THOUGHT}]
    deltas += [{"content": piece} for piece in _pieces(message["content"] or "")]
    deltas += [{"tool_calls": [call | {"index": n}]} for n, call in enumerate(message.get("tool_calls", ()))]
    for delta in deltas:
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {
        "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}],
        "usage": whole["usage"],
    }


# Responses


def _read_responses(body):
    for item in body["input"]:
        if item.get("role") == "user":
            yield None, _text(item["content"])
        elif item.get("type", "").endswith("_output"):
            yield item["call_id"], item["output"]


def _write_responses(reply, number, model):
    summary = [{"type": "summary_text", "text": THOUGHT}]
    output = [{"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": f"signed_{number}"}]
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
        output.append(message | {"content": content, "unheard_of": {"kept": [1, None]}})
    for id, tool, args in reply.calls:
        call = {"type": "function_call", "name": tool, "arguments": json.dumps(args)} if tool else args
        output.append(call | {"id": f"fc_{id}", "call_id": id, "status": "completed"})
    usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT, "total_tokens": TOKENS_IN + TOKENS_OUT}
    usage |= {"input_tokens_details": {"cached_tokens": 3}, "output_tokens_details": {"reasoning_tokens": 2}}
    head = {"id": f"resp_{number}", "object": "response", "created_at": 1_900_000_000, "model": model}
    return head | {"status": "completed", "output": output, "usage": usage}


def _stream_responses(whole):
    events = [{"type": "created", "response": whole | {"status": "in_progress", "output": [], "usage": None}}]
    for n, item in enumerate(whole["output"]):
        at = {"output_index": n, "item_id": item["id"]}
        empty = {name: type(item[name])() for name in ("summary", "content", "arguments") if name in item}
        events.append({"type": "output_item.added", **at, "item": item | empty})
        if item["type"] == "reasoning":
            events.append(
                {"type": "reasoning_summary_part.added", **at, "summary_index": 0, "part": item["summary"][0]}
            )
        elif item["type"] == "message":
            pieces = _pieces(item["content"][0]["text"])
            events += [{"type": "output_text.delta", **at, "content_index": 0, "delta": piece} for piece in pieces]
        elif item["type"] == "function_call":
            events.append({"type": "function_call_arguments.delta", **at, "delta": item["arguments"]})
        events.append({"type": "output_item.done", **at, "item": item})
    events.append({"type": "completed", "response": whole})
    return [event | {"type": f"response.{event['type']}", "sequence_number": n} for n, event in enumerate(events)]


# Anthropic's messages


def _read_anthropic(body):
    for message in (each for each in body["messages"] if each["role"] == "user"):
        for block in message["content"]:
            yield block.get("tool_use_id"), _text(block.get("content", [block]))


def _write_anthropic(reply, number, model):
    content = [{"type": "thinking", "thinking": THOUGHT, "signature": f"signed_{number}"}]
    content += [{"type": "text", "text": reply.text}] if reply.text else []
    content += [{"type": "tool_use", "id": id, "name": tool, "input": args} for id, tool, args in reply.calls]
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model, "content": content}
    usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
    return head | {"stop_reason": "tool_use" if reply.calls else "end_turn", "usage": usage}


def _stream_anthropic(whole):
    yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
    for n, block in enumerate(whole["content"]):
        names = [name for name in ("thinking", "signature", "text", "input") if name in block]
        yield {
            "type": "content_block_start",
            "index": n,
            "content_block": block | {name: type(block[name])() for name in names},
        }
        for name in names:
            kind, field = ("input_json", "partial_json") if name == "input" else (name, name)
            value = json.dumps(block[name]) if name == "input" else block[name]
            for piece in [value] if name == "signature" else _pieces(value):
                yield {"type": "content_block_delta", "index": n, "delta": {"type": f"{kind}_delta", field: piece}}
        yield {"type": "content_block_stop", "index": n}
    yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
    yield {"type": "message_stop"}


_WIRES = {
    "completions": (_read_chat, _write_chat, _stream_chat),
    "responses": (_read_responses, _write_responses, _stream_responses),
    "messages": (_read_anthropic, _write_anthropic, _stream_anthropic),
}
