"""The kinds of journal entry. These names are stored, and code that meets one it does not know refuses the thread."""

from typing import Final

# What an operation's key can hold.
STEP: Final = "step"
UNTYPED: Final = "untyped"  # a step's result that its declared type, if it has one, could not hold
FAILURE: Final = "failure"
RETRYING: Final = "retrying"  # a step that has failed, and has attempts left
ABANDONED: Final = "abandoned"  # a step or call that the node gave up, with its result if one came too late
CALL: Final = "call"
PAUSE: Final = "pause"
ANSWER: Final = "answer"
TIMEOUT: Final = "timeout"
TIMER: Final = "timer"
SLEPT: Final = "slept"
WITHDRAWN: Final = "withdrawn"  # a pause or timer that the node no longer waits for
STOPPED: Final = "stopped"  # an operation of any kind that raised `Stopped`, with the text that it had emitted
RECEIVING: Final = "receiving"  # a wait for a signal
SIGNAL: Final = "signal"
DRAINED: Final = "drained"  # the list of all signals of one name
JOINING: Final = "joining"  # a wait for a child
JOINED: Final = "joined"  # its final state, or else its error
UNDOING: Final = "undoing"  # a saga's final failure, with the keys of its undos

# How a task ended, under the key OUTCOME, while its superstep is unfinished.
OUTCOME: Final = ""
RESULT: Final = "result"
HALTED: Final = "halted"

WOKE: Final = "woke"  # the node made an operation after a wait of its own, or cancelled one that was in line
FINISHING: Final = "finishing"  # a step was in flight when its run learned of a stop
CHECKPOINT: Final = "checkpoint"  # of a subgraph, with the call's path as its task
FORGOTTEN: Final = "forgotten"  # removes the key

# These annotate a key, and do not replace its entry.
EXEMPT: Final = "exempt"  # strict mode does not require a replay to ask for the key
# A run gave the key's answer, or the signals that it held, to its node. Under OUTCOME: it has read all answers so far.
HEARD: Final = "heard"
REPORT: Final = "report"  # why the run failed, under the task and key to blame
SIGNED: Final = "signed"  # who made a call that is no answer, under no task and the call's name
STOP: Final = "stop"  # under no task; code that knows no stops must refuse the thread, and not carry on with it

RESULT_KINDS: Final = frozenset({STEP, UNTYPED})
COMPLETED_KINDS: Final = RESULT_KINDS | {CALL}
GIVEN_UP_KINDS: Final = frozenset({ABANDONED, WITHDRAWN})
STEP_KINDS: Final = frozenset({STEP, UNTYPED, FAILURE, RETRYING, ABANDONED})
CALL_KINDS: Final = frozenset({CALL, FAILURE, ABANDONED})
PAUSE_KINDS: Final = frozenset({PAUSE, ANSWER, TIMEOUT, WITHDRAWN})
TIMER_KINDS: Final = frozenset({TIMER, SLEPT, WITHDRAWN})
RECEIVE_KINDS: Final = frozenset({RECEIVING, SIGNAL, TIMEOUT, WITHDRAWN})
DRAIN_KINDS: Final = frozenset({DRAINED, WITHDRAWN})
JOIN_KINDS: Final = frozenset({JOINING, JOINED, FAILURE, WITHDRAWN})
MAIL_KINDS: Final = RECEIVE_KINDS | DRAIN_KINDS | JOIN_KINDS
OPEN_KINDS: Final = frozenset({PAUSE, TIMER, RECEIVING, JOINING})  # their value is a `Wait`
ENDING_KINDS: Final = frozenset({ANSWER, TIMEOUT, SLEPT, SIGNAL, JOINED})  # what came for a wait from outside
SAGA_KINDS: Final = frozenset({UNDOING})
KEYED_KINDS: Final = STEP_KINDS | CALL_KINDS | PAUSE_KINDS | TIMER_KINDS | MAIL_KINDS | SAGA_KINDS | {STOPPED}
ASIDE_KINDS: Final = frozenset({EXEMPT, HEARD, REPORT, SIGNED, STOP})
KINDS: Final = KEYED_KINDS | ASIDE_KINDS | {RESULT, HALTED, WOKE, FINISHING, CHECKPOINT, FORGOTTEN}
