"""Events as the JSON of a row, and back."""

import json
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from ilmek.storage.listings import Pending
from ilmek.storage.shown.events import EVENT_TYPES, Event
from ilmek.storage.streams.port import EventRow

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=to_jsonable_python).encode
_WITHOUT_STATE = {"node_end": "update", "run_end": "result"}


def dump_event(type: str, cursor: int, seq: int, ns: Sequence[str], fields: Mapping[str, Any]) -> str:
    event = {"type": type, "cursor": cursor, "seq": seq, "ns": ns, **fields}
    if type in _WITHOUT_STATE:
        event[_WITHOUT_STATE[type]] = None
    elif type == "interrupt":
        event["pending"] = [dict(each) for each in fields["pending"]]
    return _to_json(event)


def row_of(run_id: str, events: Sequence[str], cursor: int, ended_at: int | None = None) -> EventRow:
    text = f'{{"run_id":{_to_json(run_id)},"events":[{",".join(events)}]}}'
    # No database takes a lone surrogate, and Python's escape for one is also JSON's.
    return EventRow(cursor, ended_at, text if text.isascii() else text.encode(errors="backslashreplace").decode())


def events_in(row: EventRow, thread_id: str, after: int, types: Container[str]) -> Iterator[Event]:
    batch = json.loads(row.events)
    for event in batch["events"]:
        if event["cursor"] > after and event["type"] in types:
            event["ns"] = tuple(event["ns"])
            if event["type"] == "interrupt":
                event["pending"] = [Pending.model_validate(each) for each in event["pending"]]
            yield EVENT_TYPES[event["type"]].model_construct(run_id=batch["run_id"], thread_id=thread_id, **event)
