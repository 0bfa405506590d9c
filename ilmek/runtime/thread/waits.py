"""Staging a thread's pauses and timers: opening them, firing those that are due, and their rows in the inbox."""

from collections.abc import Container, Mapping

from ilmek.runtime.thread.draft import Draft
from ilmek.storage.details import details_of
from ilmek.storage.extensions import Attachment
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.journal.fates import new_tokens
from ilmek.storage.journal.paths import Address, with_callers
from ilmek.storage.journal.waits import Wait
from ilmek.storage.people.tags import TagRow, Tags, pause_tags, untag_pauses
from ilmek.storage.rows import PauseRow, Transition


def open_waits(draft: Draft, waits: Mapping[Address, tuple[str, Wait]]) -> None:
    """Stage each wait under its kind of entry. A new pause gets its token, and its timeout starts now."""
    in_order, now = sorted(waits.items(), key=lambda item: item[1][1].order), draft.now()
    for token, (address, (kind, wait)) in zip(
        new_tokens(len(in_order), draft.row.uid, draft.head.checkpoint.scope), in_order, strict=True
    ):
        is_new_pause = kind == kinds.PAUSE and not wait.token
        draft.record(*address, kind, (wait.opened(token, now) if is_new_pause else wait).dump())


def fire_timers(draft: Draft, now: int | None = None, spared: Container[Address] = ()) -> list[Entry]:
    """Stage the end of each wait that is due. It ranks ahead of any answer stored after its deadline."""
    now, journal = now or draft.now(), draft.journal
    due = sorted((wait.deadline or 0, address, wait) for address, wait in journal.open.items() if wait.is_due(now))
    fired = []
    answers: dict[str, list[Entry]] = {}
    for deadline, (task, key), wait in due:
        if (task, key) in spared:
            continue
        if task not in answers:
            answers[task] = [entry for entry in journal.tasks[task].values() if entry.kind == kinds.ANSWER]
        # The node may have acted on an answer that came before the timer was stored.
        stored = journal.asked_seq[task, key]
        later = [answer.seq for answer in answers[task] if answer.at >= deadline and answer.seq > stored]
        details = Details(rank=min(later), due=deadline) if later else None
        kind = kinds.TIMEOUT if wait.token or wait.signal else kinds.SLEPT
        fired.append(draft.record(task, key, kind, details=details))
    return fired


def close_waits_under(draft: Draft, call: str) -> None:
    """Close the waits of a subgraph that its caller has moved on from, since nobody will read their answers."""
    prefix = call + "/"
    for task, key in [
        address for address in (*draft.journal.open, *draft.journal.held) if address[0].startswith(prefix)
    ]:
        draft.record(task, key, kinds.FORGOTTEN)
        for halted in with_callers(task):
            if halted.startswith(prefix):
                draft.record(halted, kinds.OUTCOME, kinds.FORGOTTEN)


def inbox_rows(draft: Draft, tokens: set[str]) -> list[PauseRow]:
    row, journal = draft.row, draft.journal
    return [
        PauseRow(wait.token, row.thread_id, row.graph, wait.node, wait.created_at, wait.deadline, wait.dump_for_inbox())
        for wait in [journal.open[journal.tokens[token]] for token in sorted(tokens)]
    ]


def inbox_tags(draft: Draft, transition: Transition) -> list[Attachment]:
    store, row, journal = draft.store, transition.thread, draft.journal
    if store is None or not (details := details_of(row)) or (tags := store.extension(Tags)) is None:
        return []
    added = [
        TagRow(row.uid, wait.token, tag, wait.created_at)
        for wait in (journal.open[journal.tokens[pause.token]] for pause in transition.opened)
        for tag in pause_tags(details.get("labels", {}), wait.assignees, wait.exclude if wait.assignees else ())
    ]
    return untag_pauses(store, row, transition.closed) + ([tags.tagging(added)] if added else [])
