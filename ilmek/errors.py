"""Every error that ilmek raises. A message says what happened, where, and what to do; it never dumps state."""

from typing import Literal

ResumeReason = Literal["unknown", "answered", "expired", "withdrawn", "invalid", "ambiguous", "forbidden"]


class IlmekError(Exception):
    """The base of every ilmek error. `Retry` never retries one."""


class ArgumentError(IlmekError, TypeError, ValueError):
    """A call was given an option or argument that it cannot use."""


class GraphError(IlmekError):
    """The graph, its state model or a route is wrong, or a node used its context in a way that cannot work."""


class InvalidUpdateError(IlmekError):
    """An input or a node's update does not fit the state model. Nothing of it was committed."""


class StateMutationError(IlmekError):
    """Code tried to change the state in place. Return an update instead."""


class SerializationError(IlmekError):
    """A value would not come back from JSON equal and of the same type."""


class LimitError(IlmekError):
    """A name, a value or a superstep is past one of the stated limits."""


class RecursionLimitError(LimitError):
    """The run used up its `recursion_limit`. `recover` continues from there."""


class NondeterminismError(IlmekError):
    """A replay left the path that was recorded, so going on could repeat an effect or misapply an answer."""


class StepError(IlmekError):
    """Stands in, on replay, for a step's recorded exception whose class is not loaded or cannot be rebuilt."""


class TerminalError(IlmekError):
    """Raise it, or a subclass, for a failure that is final. Nothing tries it again: not `Retry`, and not `recover`."""


class InterruptTimeout(IlmekError):
    """Raised in a node by `ctx.interrupt` or `ctx.receive` when its deadline passed and nothing had come."""


class Stopped(IlmekError):
    """Raised in a node whose thread was asked to stop. The node may catch it; letting it escape is no failure."""

    text: str = ""
    """The tokens that a stoppable step had emitted when it was cut short. A replay gets the same."""


class ChildError(IlmekError):
    """Raised in a node by `ctx.join` when the child has no final state."""

    thread_id: str = ""
    status: str = ""
    """The child's: "error", "aborted", "cancelled" or "deleted"."""


class ResumeError(IlmekError):
    """An answer was not taken, and nor was any other of that call. `reason` says why, in one word."""

    reason: ResumeReason = "unknown"

    def __init__(self, *args: object, reason: ResumeReason | None = None) -> None:
        super().__init__(*args)
        if reason is not None:
            self.reason = reason


class InvalidAnswerError(ResumeError):
    """An answer does not fit the pause's `answer_type`. The pause stays open."""

    reason = "invalid"
    misfits: tuple[tuple[tuple[str | int, ...], str], ...] = ()
    """For a form: places in the answer, each with why it does not fit the `answer_schema`. At most 20."""


class ThreadStateError(IlmekError):
    """The thread's status does not allow this call."""


class ThreadBusyError(ThreadStateError):
    """Another run holds the thread."""


class IncompatibleThreadError(IlmekError):
    """This code cannot load the stored thread. The thread is untouched."""


class LeaseLostError(IlmekError):
    """The thread was taken over, cancelled or deleted while this run held it. The run wrote nothing more."""


class StorageError(IlmekError):
    """The database cannot be used, or holds something that cannot be read."""
