"""Looking for what a thread's open waits are waiting for, and staging it as their outcomes.

A signal is staged as *held*: its wait has ended, but it stays in the mailbox until the node is given it. So the loser
of a race, or a superstep that is dropped before then, takes nothing.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.mail.children import Ending, ended_children, read_endings
from ilmek.runtime.thread.mail.putting_off import PutOff, put_off
from ilmek.runtime.thread.waits import fire_timers
from ilmek.storage.children.parents import is_nudged
from ilmek.storage.details import with_details
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.paths import Address
from ilmek.storage.mail.extensions import InputRow, SignalRow
from ilmek.storage.mail.reading import MailboxReader
from ilmek.storage.port import Port
from ilmek.storage.rows import ThreadRow


class Arrival(NamedTuple):
    at: int
    address: Address
    kind: str
    value: str
    details: Details

    @classmethod
    def of_child(cls, address: Address, ending: Ending) -> "Arrival":
        return cls(
            ending.at, address, kinds.JOINED, ending.value, Details(child=[ending.status, ending.graph, ending.version])
        )


class Mail:
    """What one call knows of its thread's mail."""

    def __init__(self, port: Port, thread_id: str) -> None:
        self.port, self._thread_id = port, thread_id
        self.looked_for: set[Address] = set()
        self.looked_at = 0  # the latest look has seen all that was stored by this time
        self.new_waits: dict[Address, int] = {}  # each with the rank from which its node has had no outcome yet
        self.endings: dict[str, Ending] = {}  # by the child's id
        self.put_off: PutOff | None = None
        self.next_input: InputRow | None = None
        self.taken = 0  # how many signals this run's nodes were given

    @cached_property
    def box(self) -> MailboxReader:
        return MailboxReader(self.port, self._thread_id)


def mail_of(draft: Draft) -> Mail:
    assert draft.store is not None
    if draft.mail is None:
        draft.mail = Mail(draft.store, draft.row.thread_id)
    return draft.mail


def held_keys(journal: Journal) -> set[str]:
    return {key for keys in journal.held.values() for key in keys}


def sent_by(rows: Iterable[SignalRow]) -> Details:
    senders = {row.sender for row in rows}
    return Details(by=sender) if len(senders) == 1 and (sender := senders.pop()) else Details()


async def look_for_mail(draft: Draft, lease: str | None = None) -> None:
    """Call it before `end_waits`. Given the run's lease, a signal that comes later is sure to refuse its release."""
    mail, waits, began = mail_of(draft), draft.journal.mail_waits.copy(), draft.now()
    delay = None
    endings: dict[str, Ending] = {}
    if wanted := Counter(wait.signal for wait in waits.values() if wait.signal):
        if lease is not None and not waits.keys() <= mail.new_waits.keys():  # a new one may find its signal there
            await mail.box.watch(lease, wanted, draft.row.revision)
        await mail.box.read(wanted, held_keys(draft.journal))
    if joins := [wait for wait in waits.values() if wait.child]:
        ended = await ended_children(mail.port, draft.row, {wait.child for wait in joins})
        if (delay := await put_off(mail.port, draft.row, draft.journal, ended, draft.now())) is None:
            endings = await read_endings(mail.port, draft.row, ended)
    mail.looked_for, mail.looked_at = set(waits), began
    mail.endings, mail.put_off = endings, delay


def arrivals(draft: Draft) -> list[Arrival]:
    """What the latest look found for the open waits, oldest first."""
    if not draft.journal.mail_waits or (mail := draft.mail) is None:
        return []
    waits, held, found = draft.journal.mail_waits, held_keys(draft.journal), []
    queues = {wait.signal: mail.box.free(wait.signal, held) for wait in waits.values() if wait.signal}
    oldest = {name: next(queue, None) for name, queue in queues.items()}
    for address, wait in waits.items():
        if (ending := mail.endings.get(wait.child)) is not None and address in mail.looked_for:
            found.append(Arrival.of_child(address, ending))
        elif (row := oldest.get(wait.signal)) is not None and not wait.is_due(row.at - 1):
            found.append(Arrival(row.at, address, kinds.SIGNAL, row.value, Details(held=[row.key]) | sent_by([row])))
            oldest[wait.signal] = next(queues[wait.signal], None)
    return sorted(found, key=lambda arrival: arrival.at)


def due_for_mail(draft: Draft, due_at: int | None) -> int | None:
    """When a thread that waits for mail is due, its timers aside. `due_at` is as stored, if it was already waiting."""
    if is_nudged(draft.row) and any(wait.child for wait in draft.journal.mail_waits.values()):
        return min(due_at or draft.now(), draft.now())
    return due_at or (draft.mail.put_off.until if draft.mail and draft.mail.put_off else None)


def with_awaited(row: ThreadRow, draft: Draft, *, is_release: bool) -> ThreadRow:
    """Name the one child whose good end is worth a look, if there is one. Only a release has just seen them all."""
    child = None
    if is_release and draft.mail is not None:
        children = [wait.child for wait in draft.journal.mail_waits.values() if wait.child]
        if children and draft.mail.put_off is not None:
            child = draft.mail.put_off.awaited
        elif len(children) == 1:
            child = children[0]
    return with_details(row, awaited=[child] if child else [])


def end_waits(draft: Draft, answers: Sequence[Entry] = ()) -> list[Entry]:
    """Stage the end of each wait that is due or has mail, ranked by time with these answers, which no node has had."""
    if not draft.journal.mail_waits or (mail := draft.mail) is None:
        return fire_timers(draft)
    found = arrivals(draft)
    # A timer may fire only if all that was stored before it was due has been seen.
    now = max([mail.looked_at or draft.now(), *(each.at for each in found), *(each.at for each in answers)])
    spared = {arrival.address for arrival in found} | (draft.journal.mail_waits.keys() - mail.looked_for)
    ended = fire_timers(draft, now, spared)
    unseen: dict[str, list[Entry]] = {}
    for entry in (*answers, *ended) if found else ():
        unseen.setdefault(entry.task, []).append(entry)
    queued: dict[tuple[str, int], list[Entry]] = {}
    for arrival in found:
        task, rivals = arrival.address[0], unseen.get(arrival.address[0], [])
        if (floor := mail.new_waits.get(arrival.address)) is not None:
            if (task, floor) not in queued:
                queued[task, floor] = not_handed_over(draft.journal, task, floor)
            rivals = queued[task, floor]
        ended.append(stage_arrival(draft, arrival, rivals))
    return ended


def end_waits_at_claim(draft: Draft, given: Sequence[Entry] = ()) -> None:
    """`end_waits` for a call that begins a run, with its own answers and those that no earlier run lived to read."""
    journal, answers = draft.journal, list(given)
    for task in dict.fromkeys(task for task, _ in journal.mail_waits):
        answers += _unread_answers(journal, task)
    end_waits(draft, answers)
    if answers and journal.mail_waits:  # the node may now act on them, so no later takeover may put mail first
        draft.record(answers[0].task, kinds.OUTCOME, kinds.HEARD)


def _unread_answers(journal: Journal, task: str) -> list[Entry]:
    """The eager ones, which no node acts on unrecorded. A run numbers its entries below an answer until it reads it."""
    entries = journal.tasks[task].values()
    read = max(journal.last_heard, *(entry.seq for entry in entries if entry.kind != kinds.ANSWER))
    return [entry for entry in entries if entry.seq > read and journal.asked[task, entry.key].eager]


def stage_arrival(draft: Draft, arrival: Arrival, rivals: Iterable[Entry]) -> Entry:
    """It ranks ahead of those of `rivals` that came later."""
    details = arrival.details | Details(due=arrival.at)
    if later := [entry.rank[0] for entry in rivals if _time_of(draft.journal, entry) > arrival.at]:
        details["rank"] = min(later)
    return draft.record(*arrival.address, arrival.kind, arrival.value, details)


def not_handed_over(journal: Journal, task: str, floor: int) -> list[Entry]:
    """The task's ended waits from this rank on. One that a step followed may have been acted on by an earlier pass."""
    entries = journal.tasks.get(task, {}).values()
    acted = max((entry.seq for entry in entries if entry.kind in kinds.STEP_KINDS | kinds.CALL_KINDS), default=0)
    return [entry for entry in entries if entry.kind in kinds.ENDING_KINDS and entry.rank[0] >= max(floor, acted)]


def _time_of(journal: Journal, entry: Entry) -> int:
    if entry.kind in (kinds.SLEPT, kinds.TIMEOUT):
        return journal.asked[entry.task, entry.key].deadline or entry.at
    return entry.details.get("due", entry.at)
