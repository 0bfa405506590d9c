"""Finding the step that a repair names, and staging what else must change with it."""

import contextlib
import difflib
import logging
from collections.abc import Sequence
from typing import NamedTuple

from ilmek.arguments import MAX_KEY, checked_name
from ilmek.errors import ArgumentError, GraphError, SerializationError, ThreadStateError
from ilmek.logs import log
from ilmek.runtime.call.answers import misfit_of
from ilmek.runtime.engine.dry import replay_dry
from ilmek.runtime.scope.options import Options
from ilmek.runtime.thread.draft import Draft
from ilmek.state import Codec, encode_answer, encode_by_own_type
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry, load_checkpoint
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.paths import Address, call_path, owner_key, with_callers
from ilmek.storage.journal.reports import failure_of
from ilmek.storage.rows import EntryRow

_DRY_SECONDS = 5.0
_LISTED = 10


class Target(NamedTuple):
    key: str
    task: str | None

    @classmethod
    def checked(cls, key: object, task: object) -> "Target":
        if task is not None and not isinstance(task, str):
            raise ArgumentError(
                f"task must be a str, as Thread.failure and the journal give it, not {type(task).__name__}"
            )
        return cls(checked_name(key, "key", 2 * MAX_KEY), task)


def find_step(draft: Draft, rows: Sequence[EntryRow], target: Target) -> Address:
    """`rows` are the stored entries, which also show the steps that were forgotten by hand."""
    key, thread_id, journal = target.key, draft.row.thread_id, draft.journal
    if not draft.head.tasks:
        raise ThreadStateError(f'thread "{thread_id}" has no unfinished superstep, so there is no step to repair')
    named = [(task, each) for task, entries in journal.tasks.items() for each in entries if "#" in each]
    named += [(row.task, row.key) for row in map(Entry.load, rows) if row.details.get("by_hand")]
    if (failure := failure_of(draft.row, journal)) and failure.task and failure.step:
        named.append((failure.task, failure.step))
    addresses = [address for address in dict.fromkeys(named) if _is_unfinished(draft, address[0])]
    found = [address for address in addresses if address[1] == key and target.task in (None, address[0])]
    if not found:
        raise _no_such_step(thread_id, target, [address for address in addresses if not _why_no_step(journal, address)])
    if not (steps := [address for address in found if not _why_no_step(journal, address)]):
        raise ArgumentError(f'"{key}" on thread "{thread_id}" is {_why_no_step(journal, found[0])}')
    if len(steps) > 1:
        tasks = ", ".join(f'"{task}"' for task, _ in steps[:_LISTED])
        raise ArgumentError(
            f'"{key}" is ambiguous on thread "{thread_id}": {len(steps):,} tasks have it; pass task=, such as {tasks}'
        )
    return steps[0]


def _no_such_step(thread_id: str, target: Target, steps: list[Address]) -> ArgumentError:
    def name(task: str | None, key: str) -> str:
        return f'"{key}" in task "{task}"' if task else f'"{key}"'

    wanted = name(target.task, target.key)
    nearest = difflib.get_close_matches(wanted, [name(*address) for address in steps], n=_LISTED, cutoff=0)
    return ArgumentError(
        f'the unfinished superstep of thread "{thread_id}" has no step {wanted}; '
        + (f"give a numbered key that it has: {', '.join(nearest)}" if nearest else "no step has been recorded in it")
    )


def _why_no_step(journal: Journal, address: Address) -> str | None:
    if wait := journal.asked.get(address):
        if wait.signal or wait.child:
            return "a wait for a signal or a child, not a step"
        return "a pause; answer it with resume_keyed, or fork to answer anew" if wait.token else "a timer, not a step"
    if call_path(*address) in journal.tasks:
        return "a subgraph call; name one of its steps instead"
    if (entry := journal.get(*address)) is None or entry.kind in kinds.STEP_KINDS:
        return None
    return "a saga's failure, which is final; name an undo" if entry.kind == kinds.UNDOING else "not a step"


def _is_unfinished(draft: Draft, task: str) -> bool:
    """Whether each subgraph on the way to the task is still at the superstep that the task belongs to."""
    for path in with_callers(task)[1:]:
        call, scope, _ = path.rsplit("/", 2)
        checkpoints = draft.journal.tasks.get(call)
        if not checkpoints or str(load_checkpoint(next(reversed(checkpoints.values()))).scope) != scope:
            return False
    return True


def make_room(draft: Draft, address: Address) -> None:
    """Make the step's task and its callers replay, and exempt their later entries from strict mode."""
    journal, (task, key) = draft.journal, address
    for timer in [each for each in journal.tasks.get(task, ()) if each != key and owner_key(each) == key]:
        draft.record(task, timer, kinds.FORGOTTEN)
    changed = journal.get(task, key)
    after = journal.last if changed is None else changed.rank[0]
    for path in reversed(with_callers(task)):
        for entry in list(journal.tasks.get(path, {}).values()):
            if entry.key == kinds.OUTCOME:
                draft.record(path, entry.key, kinds.FORGOTTEN)
            elif task.startswith(call_path(path, entry.key) + "/"):
                if entry.kind != kinds.CALL:  # the call failed or was given up, and must now be made again
                    draft.record(path, entry.key, kinds.FORGOTTEN)
            elif entry.seq > after and entry.key != key and (path, entry.key) not in journal.exempt:
                draft.record(path, entry.key, kinds.EXEMPT)


async def encode_by_hand(draft: Draft | None, options: Options, address: Address, value: object) -> str:
    """The JSON to record, given a value of the step's type or that value's JSON form. Do not commit `draft` after."""
    codec = None if draft is None else await _find_codec(draft, options, address)
    where = f'the value given for step "{address[1]}"'
    if codec is None:
        if (text := encode_by_own_type(value)) is None:
            raise ArgumentError(f"{where} has no JSON form; give plain data or a model. Nothing was changed")
        message = (
            'a replay did not come to step "%s", so the value is checked only when the thread continues; '
            "if the node needs deps to get there, pass them"
        )
        log(logging.WARNING, message, address[1], thread_id=options.thread_id)
        return text
    try:
        return codec.encode(_as_its_type(codec, value, where) if codec.typed else value, where)[0]
    except SerializationError as error:
        wanted = "a value of the step's type" if codec.typed else "plain JSON, as the step declares no type"
        raise ArgumentError(f"{error}. Give {wanted}; nothing was changed") from None


def _as_its_type(codec: Codec, value: object, where: str) -> object:
    """A JSON form is read as an answer is: by the type's schema first, since validation would take `true` for 1."""
    with contextlib.suppress(SerializationError):
        _, decoded = codec.encode(value, where)
        if type(decoded) is type(value) and decoded == value:
            return value
    text = encode_answer(value, True, where)
    with contextlib.suppress(GraphError):  # the type has no schema
        if misfit := misfit_of(codec.json_schema(where), text):
            raise SerializationError(f"{where} does not fit {misfit}")
    return codec.decode(text, where)


async def _find_codec(draft: Draft, options: Options, address: Address) -> Codec | None:
    """Only the node's code knows a step's type, so replay its task, and no other, as far as the step."""
    make_room(draft, address)
    journal, paths = draft.journal, with_callers(address[0])
    journal.tasks = {path: entries for path, entries in journal.tasks.items() if path.partition("/")[0] == paths[0]}
    for path in paths:
        journal.tasks.setdefault(path, {})  # a dry pass skips a task that has no journal
    return (await replay_dry(draft, options, _DRY_SECONDS)).found.codecs.get(address)
