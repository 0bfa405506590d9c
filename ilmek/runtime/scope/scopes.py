"""Where a task stands: in which run, in which graph of it, in which superstep."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ilmek.graphs.compiled import Node
from ilmek.logs import log
from ilmek.metrics.instruments import Metrics
from ilmek.runtime.scope.emitter import Emitter
from ilmek.runtime.scope.load import Load
from ilmek.runtime.scope.options import Options
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.head import Head
from ilmek.runtime.thread.leases.lease import Lease
from ilmek.runtime.thread.listener import Listener
from ilmek.runtime.thread.waking import Waking
from ilmek.runtime.thread.watching.stop import Stop
from ilmek.runtime.thread.writer import Writer
from ilmek.state import Codec
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.paths import Address
from ilmek.storage.journal.waits import Wait

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


class Blame(NamedTuple):
    """The task and key that an exception came from."""

    error: BaseException  # held, so that its id is not used again
    task: str
    key: str  # empty if no operation raised it
    is_final: bool = False  # it ends the run whatever a node catches, as an undo's failure does


@dataclass(slots=True)
class DryRun:
    """What a dry pass found. A dry pass is a replay that calls no step's function and stores nothing."""

    problems: list[str] = field(default_factory=list)
    codecs: dict[Address, Codec] = field(default_factory=dict)  # of the results of the steps that it came to


@dataclass(slots=True)
class RunScope:
    """What every task of one run shares."""

    run_id: str
    options: Options
    draft: Draft
    lease: Lease
    writer: Writer
    emitter: Emitter | None
    tracer: "Tracer | None"
    waking: Waking | None = None  # a cache; `None` again once the superstep ends or a wait does
    aborting: bool = False
    dry: DryRun | None = None
    metrics: Metrics | None = None
    load: Load | None = None  # only a worker's run keeps one
    blamed: dict[int, Blame] = field(default_factory=dict)  # by the id of each exception that has left a node
    listener: Listener = field(init=False)
    stop: Stop = field(init=False)

    def __post_init__(self) -> None:
        self.listener = Listener(self.draft, self.writer)
        self.stop = self.lease.stop
        self.lease.on_nudge = self.listener.nudge

    def dry_copy(self, journal: Journal) -> "RunScope":
        """A run on this journal that has no database, and so stores nothing."""
        return dry_run(Draft(None, self.draft.row, self.draft.now(), self.draft.head, journal), self.options)

    def is_final(self, error: BaseException) -> bool:
        return (blame := self.blamed.get(id(error))) is not None and blame.is_final

    def log(self, level: int, message: str, *args: object, node: str | None = None) -> None:
        if self.dry is None:
            log(level, message, *args, thread_id=self.options.thread_id, run_id=self.run_id, node=node)


def dry_run(draft: Draft, options: Options) -> RunScope:
    """`draft` must have no store."""
    run_id = str(uuid.uuid4())
    lease = Lease(draft, run_id, 0.0, lambda: None)
    return RunScope(run_id, options, draft, lease, Writer(draft, lease), None, None, dry=DryRun())


class GraphScope(NamedTuple):
    """The root graph, or one call of a subgraph."""

    run: RunScope
    path: str = ""  # of the call in the journal; empty at the root
    ns: tuple[str, ...] = ()  # the calls that lead here, as events and pauses name them
    order: tuple[int, ...] = ()  # sorts its pauses among the thread's
    caller: Head | None = None  # of the graph whose node called this one
    is_racing: Callable[[], bool] = bool  # whether a caller has a race open; `bool()` is false

    def prefix(self, head: Head) -> str:
        """What the paths of the tasks at this checkpoint begin with."""
        return f"{self.path}/{head.checkpoint.scope}/" if self.path else ""


@dataclass(slots=True)
class KnownFunction:
    """What was worked out about a step's function, for a loop or a fan-out that calls it again."""

    fn: object
    returns: object
    codec: Codec
    is_async: bool
    name: str  # as its calls are digested


@dataclass(slots=True)
class SuperstepScope:
    graph: GraphScope
    number: int
    remaining: int  # supersteps that the run allows after this one
    head: Head
    last_function: KnownFunction | None = None


@dataclass(slots=True)
class TaskScope:
    run: RunScope
    superstep: SuperstepScope
    node: Node
    name: str
    path: str
    index: int  # among the tasks of its superstep
    left_waiting: "Halt | None" = None  # pauses in the subgraphs whose failure ended its latest attempt
    failed_at: tuple[int, str] | None = None  # when, and on which operation, the attempt before this one failed

    def emit(self, type: str, **fields: Any) -> None:
        if (emitter := self.run.emitter) is not None:
            emitter.emit(type, self.superstep.graph.ns, node=self.node.name, task=self.name, **fields)


@dataclass(slots=True)
class Halt:
    """Tasks that halted to wait, and their new waits. The root graph stores these when it releases the thread."""

    tasks: dict[str, int] = field(default_factory=dict)  # by path, the `seq` at which each halted
    waits: dict[Address, tuple[str, Wait]] = field(default_factory=dict)  # with the entry's kind
    failed_attempts: dict[str, int] = field(default_factory=dict)  # of tasks that are under way with their `Retry`
    eager: bool = False  # one of its waits, new or stored, continues its task even while other work runs

    def absorb(self, other: "Halt") -> None:
        self.tasks.update(other.tasks)
        self.waits.update(other.waits)
        self.failed_attempts.update(other.failed_attempts)
        self.eager |= other.eager

    def is_outdated(self, news: dict[Address, int]) -> bool:
        """Whether a wait of one of its tasks ended just as that task halted."""
        return any(seq > self.tasks.get(task, seq) for (task, _), seq in news.items())

    def make_eager(self) -> None:
        self.waits = {address: (kind, wait._replace(eager=True)) for address, (kind, wait) in self.waits.items()}
        self.eager = True

    def take_eager_waits(self) -> dict[Address, tuple[str, Wait]]:
        """Remove and give the new eager waits. A pause that is reopened has a token, and stays for the release."""
        addresses = [address for address, (_, wait) in self.waits.items() if wait.eager and not wait.token]
        return {address: self.waits.pop(address) for address in addresses}

    def first_deadline(self) -> int | None:
        return min((wait.deadline for _, wait in self.waits.values() if wait.deadline is not None), default=None)
