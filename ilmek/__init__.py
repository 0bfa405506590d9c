"""Agent and approval workflows that survive pauses, crashes and deploys."""

from ilmek import events
from ilmek.errors import (
    ArgumentError,
    ChildError,
    GraphError,
    IlmekError,
    IncompatibleThreadError,
    InterruptTimeout,
    InvalidAnswerError,
    InvalidUpdateError,
    LeaseLostError,
    LimitError,
    NondeterminismError,
    RecursionLimitError,
    ResumeError,
    SerializationError,
    StateMutationError,
    StepError,
    Stopped,
    StorageError,
    TerminalError,
    ThreadBusyError,
    ThreadStateError,
)
from ilmek.graphs.builder import GraphBuilder, graph
from ilmek.graphs.compiled import Graph
from ilmek.graphs.control import END, START, Command, Retry, Send
from ilmek.graphs.document import GraphSpec
from ilmek.graphs.limits import Limit
from ilmek.graphs.mermaid import to_mermaid
from ilmek.graphs.specs import from_spec, to_spec
from ilmek.results import Result, Snapshot, Thread
from ilmek.runtime.api import Run, recover, resume, resume_keyed, run
from ilmek.runtime.inspect import get_thread, history, wait_thread
from ilmek.runtime.node.context import Context, current_context
from ilmek.runtime.node.operations.steps import idempotency_key
from ilmek.runtime.node.signed import Signed
from ilmek.runtime.repair import forget_step, set_step, update_state
from ilmek.runtime.scope.options import RunOptions
from ilmek.state import ABSENT, Append, LastWrite, Lossy, Merge, Overwrite, Reduce, Remove, Update, Upsert
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.listings import JournalEntry, Pending, ThreadInfo
from ilmek.storage.memory import InMemoryCheckpointer
from ilmek.storage.people.actors import Actor
from ilmek.storage.upkeep.stats import ThreadCount
from ilmek.sync import run_sync
from ilmek.workers.schedules import Schedule
from ilmek.workers.worker import Worker

__all__ = [
    "ABSENT",
    "END",
    "START",
    "Actor",
    "Append",
    "ArgumentError",
    "Checkpointer",
    "ChildError",
    "Command",
    "Context",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "GraphSpec",
    "IlmekError",
    "InMemoryCheckpointer",
    "IncompatibleThreadError",
    "InterruptTimeout",
    "InvalidAnswerError",
    "InvalidUpdateError",
    "JournalEntry",
    "LastWrite",
    "LeaseLostError",
    "Limit",
    "LimitError",
    "Lossy",
    "Merge",
    "NondeterminismError",
    "Overwrite",
    "Pending",
    "RecursionLimitError",
    "Reduce",
    "Remove",
    "Result",
    "ResumeError",
    "Retry",
    "Run",
    "RunOptions",
    "Schedule",
    "Send",
    "SerializationError",
    "Signed",
    "Snapshot",
    "StateMutationError",
    "StepError",
    "Stopped",
    "StorageError",
    "TerminalError",
    "Thread",
    "ThreadBusyError",
    "ThreadCount",
    "ThreadInfo",
    "ThreadStateError",
    "Update",
    "Upsert",
    "Worker",
    "current_context",
    "events",
    "forget_step",
    "from_spec",
    "get_thread",
    "graph",
    "history",
    "idempotency_key",
    "recover",
    "resume",
    "resume_keyed",
    "run",
    "run_sync",
    "set_step",
    "to_mermaid",
    "to_spec",
    "update_state",
    "wait_thread",
]
