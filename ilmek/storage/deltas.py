"""Snapshots and deltas: writing them, choosing between them, and replaying them as plain JSON with no model.

A snapshot is an object of channels, and a delta an object of operations, each with its channels. The first release
would read the codec's remarks as data, so a row that has any takes a form that it refuses: the snapshot as
`[channels, origin]`, and the delta with the key "remarks". For `origin`, see `Head`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from ilmek.state import Delta, UnknownEdit, apply_edit, has_remarks, json_name
from ilmek.storage.damage import WrittenByNewerCode
from ilmek.storage.rows import CheckpointRow

Document = dict[str, Any]

_ROW_WEIGHT = 128  # what fetching and parsing one more row costs, in bytes of JSON
_SLACK = 4096  # a load of this many bytes takes no longer than its round trip


def _dump_channels(channels: Mapping[str, str]) -> str:
    return "{" + ",".join([f"{json_name(name)}:{text}" for name, text in channels.items()]) + "}"


def dump_snapshot(channels: Mapping[str, str], tasks: str, origin: Mapping[str, str]) -> str:
    text = _dump_channels(channels)
    return f"[{text},{_dump_channels(origin)}]" if origin or has_remarks(text) or has_remarks(tasks) else text


def dump_delta(delta: Delta | None, tasks: str) -> str:
    if delta is None:
        text = ""
    elif delta.replaced and not (delta.extended or delta.merged or delta.edited):
        text = f'"set":{_dump_channels(delta.replaced)}'
    elif delta.extended and not (delta.replaced or delta.merged or delta.edited):
        text = f'"extend":{_dump_channels(delta.extended)}'
    else:
        parts = (("set", delta.replaced), ("extend", delta.extended), ("merge", delta.merged), ("edit", delta.edited))
        text = ",".join([f'"{name}":{_dump_channels(channels)}' for name, channels in parts if channels])
    if has_remarks(text) or has_remarks(tasks):
        text = f'"remarks":true{"," if text else ""}{text}'
    return f"{{{text}}}"


def as_snapshot(rows: Sequence[CheckpointRow]) -> str:
    """The last row's state as a snapshot, which needs none of the rows before it."""
    channels = {name: to_json(data).decode() for name, data in last_document(rows).items()}
    return dump_snapshot(channels, with_tasks(rows)[-1].tasks, origin_of(rows))


def origin_of(rows: Sequence[CheckpointRow]) -> dict[str, str]:
    """`Head.origin`, if the latest snapshot has one and is of the last row's superstep."""
    snapshot = next(row for row in reversed(rows) if row.is_snapshot)
    if snapshot.scope != rows[-1].scope or snapshot.state[0] != "[" or snapshot.state.endswith(",{}]"):
        return {}
    return {name: to_json(data).decode() for name, data in from_json(snapshot.state)[1].items()}


def weight_of(state: str, tasks: str) -> int:
    return len(state) + len(tasks) + _ROW_WEIGHT


def with_tasks(rows: Sequence[CheckpointRow]) -> list[CheckpointRow]:
    """Fill in the tasks that a pause's row leaves out, so that a large fan-out is not stored again with each."""
    filled: list[CheckpointRow] = []
    for row in rows:
        filled.append(row if row.tasks or not filled else row._replace(tasks=filled[-1].tasks))
    return filled


def needs_snapshot(chain_weight: int, size: int) -> bool:
    """Whether loading the chain would cost over twice the `size` of the state and its tasks.

    A snapshot is then smaller than the rows since the last one, so storage stays linear; and a state that only grows
    by large items needs none at all.
    """
    return chain_weight > 2 * size + _SLACK


def documents(rows: Sequence[CheckpointRow]) -> Iterator[Document]:
    """The state at each row in turn. Deltas change the document in place, so use it before taking the next."""
    document: Document = {}
    previous = None
    for row in rows:
        stored = from_json(row.state)
        if row.is_snapshot:
            document = {**(stored[0] if type(stored) is list else stored)}
        elif previous != row.seq - 1:
            raise ValueError(f"checkpoint {row.seq - 1} is missing")
        else:
            try:
                _apply(document, stored)
            except UnknownEdit as error:
                raise WrittenByNewerCode(f'a change of kind "{str(error)[:40]}" in checkpoint {row.seq}') from None
        previous = row.seq
        yield document


def _apply(document: Document, delta: dict[str, Any]) -> None:
    for operation, channels in delta.items():
        if operation == "set":
            document.update(channels)
        elif operation == "extend":
            for name, items in channels.items():
                document[name].extend(items)
        elif operation == "merge":
            for name, items in channels.items():
                document[name].update(items)
        elif operation == "edit":
            for name, edit in channels.items():
                document[name] = apply_edit(document[name], edit)
        elif operation != "remarks":
            raise UnknownEdit(operation)


def last_document(rows: Sequence[CheckpointRow]) -> Document:
    if not rows:
        raise ValueError("it has no checkpoint")
    *_, document = documents(rows)
    return document
