"""What one thread of one graph should do, worked out with no storage, leases or asyncio."""

from copy import deepcopy
from dataclasses import dataclass, field

from ilmek import ResumeError, ThreadStateError

PAUSE, SLEEP = "pause", "sleep"
RACE = "race"  # a pause that beats a timer
GIVE_UP = "quote"  # a step that times out
SAGA = "saga"  # "hold", two failed attempts at "bill", and the undo "release"
# The graph: supersteps, their nodes, and what each node does in order. Anything not named above is a step.
PROGRAM = [
    {"prepare": ["reserve", GIVE_UP, "charge"]},
    {"left": ["draft", PAUSE, "send"], "right": [PAUSE]},
    {"bill": [RACE, SAGA]},
    {"finish": ["label", SLEEP, "ship"]},
]
STEPS = ["reserve", "charge", "draft", "send", "release", "label", "ship"]
END = len(PROGRAM)
FAILED = ("error", "stalled")


class Failure(Exception):
    """A step raised."""


class Crash(Exception):
    """The process died in a step."""


@dataclass
class Work:
    """An unfinished superstep."""

    steps: dict = field(default_factory=dict)
    waits: dict = field(default_factory=dict)  # by node: None while open, then the answer
    halted: set = field(default_factory=set)
    results: dict = field(default_factory=dict)

    @property
    def open(self):
        return sorted(node for node, answer in self.waits.items() if answer is None)

    @property
    def has_undos(self):
        return SAGA in self.steps and "release" not in self.steps

    @property
    def pauses(self):
        return [node for node in self.open if node != "finish"]


@dataclass(eq=False)
class Point:
    log: list
    stage: int
    work: Work
    parent: "Point | None" = None

    def shown(self):
        tasks = PROGRAM[self.stage] if self.stage < END else ()
        return self.log, [node for node in tasks if node not in self.work.results], self.work.pauses


class Model:
    """Each call gives the status that it ends in, or raises. `trouble` is a step's name and `Failure` or `Crash`."""

    def __init__(self):
        self.status = None
        self.now = Point([], END, Work())
        self.history = []  # oldest first
        self.effects = []
        self.failed_step = None
        self.in_flight = None, None  # the work that a crash cut off, and its step

    def run(self, at, trouble, text, discard, submit):
        point, status, origin = self._open(at)
        drops = discard == "always" or (discard == "failed" and status in FAILED and not point.work.pauses)
        drops &= discard == "always" or not point.work.has_undos
        if status not in (None, "done", "cancelled") and not drops:
            raise ThreadStateError
        self.now = Point([*point.log, text], 0, Work())
        self._checkpoint(origin)
        return self._continue(trouble, submit)

    def answer(self, at, trouble, text, nodes, submit):
        point, _, origin = self._open(at, answers=nodes)
        if not set(nodes) <= set(point.work.pauses):
            raise ResumeError
        self._adopt(point, origin)
        self.now.work.waits.update(dict.fromkeys(nodes, text))
        if not self.now.work.pauses:
            return self._continue(trouble, submit)
        if origin:
            self.status = "interrupted"
        return "interrupted"

    def recover(self, at, trouble):
        point, status, origin = self._open(at)
        if status is None:
            raise ThreadStateError
        if status in ("done", "cancelled", "interrupted"):
            return status
        self._adopt(point, origin)
        if "finish" in self.now.work.open:
            self.now.work.waits["finish"] = "slept"
        return self._continue(trouble, False)

    def cancel(self):
        if self.status is None:
            raise ThreadStateError
        if self.status != "done":
            self.status, self.now = "cancelled", Point(self.now.log, END, Work())

    def stop(self):
        """With the run that winds the thread down."""
        if self.status is None:
            raise ThreadStateError
        if self.status in ("done", "cancelled"):
            return self.status
        work, nodes = self.now.work, PROGRAM[self.now.stage]
        cut_off, step = self.in_flight
        if cut_off is work:  # its step is finished, since the effect may have happened
            self._task(None, [step], None)
        ends = [work.results.get(node) or self._stopped_task(node, nodes[node]) for node in nodes]
        self.now = Point(self.now.log + [line for lines in ends for line in lines], END, Work())
        self._checkpoint()
        self.status = "cancelled"
        return self.status

    def _stopped_task(self, node, actions):
        """It writes nothing, unless all that it has left to do is an undo."""
        work = self.now.work
        waits = (PAUSE, SLEEP, RACE)
        is_through = all(work.waits.get(node) if action in waits else action in work.steps for action in actions)
        return self._task(node, actions, None) if is_through else []

    def prune(self, keep):
        dropped = len(self.history[:-keep])
        self.history = self.history[-keep:]
        return dropped

    def _open(self, at, answers=()):
        """Where a call starts, the status there, and the checkpoint that it branches from, if any."""
        origin = None if at is None else self.history[at]
        if origin is not None and origin is self.history[-1] and self.status != "cancelled":
            answers_anew = answers and origin.work.open and not set(answers) <= set(self.now.work.pauses)
            origin = origin if answers_anew else None
        if origin is None:
            return self.now, self.status, None
        work = origin.work
        waiting = "interrupted" if work.pauses else "sleeping"
        status = waiting if work.open else "done" if origin.stage == END else "error"
        return Point(origin.log, origin.stage, deepcopy(work)), status, origin

    def _adopt(self, point, origin):
        self.now = point
        if origin:
            self._checkpoint(origin)

    def _checkpoint(self, parent=None):
        parent = parent or (self.history[-1] if self.history else None)
        self.history.append(Point(self.now.log, self.now.stage, deepcopy(self.now.work), parent))

    def _continue(self, trouble, submit):
        self.status = "queued" if submit else "running"
        while self.status == "running":
            self._superstep(trouble)
        return self.status

    def _superstep(self, trouble):
        work, nodes = self.now.work, PROGRAM[self.now.stage]
        self.in_flight = None, None
        blocked = work.halted if work.open else set()
        ends = {node: self._task(node, nodes[node], trouble) for node in nodes.keys() - work.results.keys() - blocked}
        if Crash in ends.values():  # only steps outlive a crash
            self.status, self.in_flight = "stalled", (work, trouble[0])
            raise Crash
        work.results |= {node: end for node, end in ends.items() if isinstance(end, list)}
        halted = {node for node, end in ends.items() if end is None}
        work.halted = (work.halted - ends.keys()) | halted
        work.waits |= dict.fromkeys(halted)
        if halted or (work.open and work != self.history[-1].work):
            self._checkpoint()
        if Failure in ends.values():
            self.status, self.failed_step = "error", f"{trouble[0]}#0"
            raise Failure
        if work.open:
            self.status = "interrupted" if work.pauses else "sleeping"
            return
        log = self.now.log + [line for node in nodes for line in work.results[node]]
        self.now = Point(log, self.now.stage + 1, Work())
        self._checkpoint()
        self.status = "done" if self.now.stage == END else "running"

    def _task(self, node, actions, trouble):
        """The node's lines for the log, None if it waits, or the trouble that it met."""
        work, lines = self.now.work, []
        for action in actions:
            if action in (PAUSE, SLEEP, RACE):
                if work.waits.get(node) is None:
                    return None
                lines.append(work.waits[node])
                continue
            if action == SAGA:
                self.effects += [] if SAGA in work.steps else ["hold", "bill", "bill"]
                work.steps[SAGA], action = "failed", "release"
            if action not in work.steps:
                self.effects.append(action)
                if trouble and trouble[0] == action:
                    if trouble == ("charge", Failure):  # nothing has followed the give-up, so it is forgotten
                        del work.steps[GIVE_UP]
                    return trouble[1]
                work.steps[action] = action if action in (GIVE_UP, "release") else f"{action} {len(self.effects)}"
            lines.append(work.steps[action])
        return lines
