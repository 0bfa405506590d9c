"""Where a task stands: in which run, in which graph of it, in which superstep."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ilmek.graphs.compiled import Node
from ilmek.logs import log
from ilmek.runtime.emitter import Emitter
from ilmek.runtime.lease import Lease
from ilmek.runtime.ledger import Ledger
from ilmek.runtime.options import Options
from ilmek.runtime.waking import Waking
from ilmek.storage.journal import Slot, Wait

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


@dataclass(slots=True)
class Shared:
    """What every task of one run shares."""

    run_id: str
    options: Options
    ledger: Ledger
    lease: Lease
    emitter: Emitter | None
    tracer: "Tracer | None"
    waking: Waking | None = None  # worked out at most once for each pass over the root's superstep
    stopping: bool = False

    def log(self, level: int, message: str, *args: object, node: str | None = None) -> None:
        log(level, message, *args, thread_id=self.options.thread_id, run_id=self.run_id, node=node)


@dataclass(slots=True)
class Frame:
    """One superstep of the root graph or of a subgraph."""

    shared: Shared
    superstep: int
    remaining: int
    prefix: str = ""  # of its tasks' paths in the journal
    ns: tuple[str, ...] = ()
    order: tuple[int, ...] = ()  # places its pauses among the thread's


@dataclass(slots=True)
class Site:
    """One task."""

    frame: Frame
    node: Node
    name: str
    path: str
    index: int
    left_waiting: "Halt | None" = None  # pauses in the subgraphs whose failure ended its latest attempt

    def emit(self, type: str, **fields: Any) -> None:
        if (emitter := self.frame.shared.emitter) is not None:
            emitter.emit(type, self.frame.ns, node=self.node.name, task=self.name, **fields)


@dataclass(slots=True)
class Halt:
    """Tasks that stopped to wait, and their new waits. Only the root stores these, with its release."""

    tasks: list[str] = field(default_factory=list)
    waits: dict[Slot, tuple[str, Wait]] = field(default_factory=dict)  # with the entry's kind

    def absorb(self, other: "Halt") -> None:
        self.tasks += other.tasks
        self.waits.update(other.waits)
