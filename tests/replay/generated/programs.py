"""Random node programs, as trees."""

import itertools
import random
from typing import NamedTuple

ALWAYS = 10**6
TIMEOUTS = ("wait_for", "timeout", "cancel")
_LEAVES = {"step": 12, "pause": 2, "sleep": 1}
_SHAPES = {
    "sequence": 5,
    "try": 4,
    "saga": 3,
    "race": 3,
    "call": 2,
    "gather": 2,
    "as_completed": 2,
    "wait": 2,
    "semaphore": 1,
    "group": 2,
    "hedge": 10,
    **dict.fromkeys(TIMEOUTS, 1.5),
}
KINDS = {*_LEAVES, *_SHAPES}


class Part(NamedTuple):
    kind: str
    name: str  # unique in its program, and the key of its operation
    options: dict
    parts: tuple = ()

    def walk(self):
        yield self
        for part in self.parts:
            yield from part.walk()

    def __str__(self):
        options = " ".join(f"{name}={value}" for name, value in self.options.items() if value)
        return "\n".join([f"{self.kind} {self.name} {options}", *map(str, self.parts)]).replace("\n", "\n  ")


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.has_hedge = False
        self.hedges = seed % 10 == 8
        self.has_ties = self.random.random() < 0.3
        self.nests = False

    def seconds(self, most=2):
        return self.random.randint(1, 2 * most) / 2 if self.has_ties else round(self.random.uniform(0.01, most), 4)

    def maybe(self, chance, value=True):
        return value if self.random.random() < chance else None

    def part(self, depth, is_timed=False):
        kinds = _LEAVES if depth <= 0 or self.maybe(0.25) else _SHAPES
        # Which of two timers fires first is a read of the clock, if they tie or if one cancels nothing.
        barred = {
            *(TIMEOUTS if is_timed > self.nests or self.hedges else ()),
            *(() if self.hedges > self.has_hedge else ["hedge"]),
        }
        [kind] = self.random.choices(list(kinds), [0 if each in barred else kinds[each] for each in kinds])
        self.has_hedge |= kind == "hedge"
        name = f"{kind}{next(self.numbers)}"
        if kind in _LEAVES:
            return Part(kind, name, self.leaf_options(kind))
        if kind == "call":
            return self.graph(name, [self.part(depth - 1, is_timed) for _ in range(self.random.randint(1, 2))])
        count = 1 if kind in TIMEOUTS else 2 if kind in ("try", "hedge") else self.random.randint(2, 3)
        parts = tuple(self.part(depth - 1, is_timed or kind in TIMEOUTS) for _ in range(count))
        part = Part(kind, name, self.shape_options(kind, count, is_timed), parts)
        if kind in ("saga", "group", *TIMEOUTS) and self.maybe(0.7):
            return Part("try", f"try{next(self.numbers)}", {}, (part, self.part(0)))
        return part

    def graph(self, name, nodes):
        """Its nodes run side by side."""
        return Part("call", name, {"retries": self.maybe(0.2)}, tuple(nodes))

    def timed_branches(self):
        """Branches that each do something, and then something else within a timeout."""

        def branch():
            both = shape("gather", self.part(0), self.part(0), return_exceptions=False)
            timed = shape(self.random.choice(TIMEOUTS), both, seconds=self.seconds(3))
            return shape("sequence", self.part(0), shape("try", timed, self.part(0)))

        return shape("gather", branch(), branch(), branch(), return_exceptions=True)

    def deadlines(self, depth):
        """Timeouts that begin some operations before the one that they end, within and beside each other."""
        if depth <= 0 or self.maybe(0.15):
            return self.part(int(self.maybe(0.2, 1) or 0), is_timed=True)
        parts = [self.deadlines(depth - 1) for _ in range(self.random.randint(2, 3))]
        if self.maybe(0.4):
            inside = shape("gather", *parts, return_exceptions=bool(self.maybe(0.5)))
        else:
            inside = shape("sequence", *parts)
        if self.maybe(0.2):
            return inside
        return shape("try", shape(self.random.choice(TIMEOUTS), inside, seconds=self.seconds(3 * depth)), self.part(0))

    def leaf_options(self, kind):
        if kind == "sleep":
            return {"seconds": self.seconds(4)}
        if kind == "pause":
            return {"eager": bool(self.maybe(0.5)), "timeout": self.maybe(0.2, self.seconds(4))}
        return {
            "seconds": self.maybe(0.85, self.seconds()) or 0,
            "failures": self.maybe(0.25, self.random.choice([1, 1, 2, ALWAYS])) or 0,
            "sync": self.maybe(0.2),
            "timeout": self.maybe(0.1, self.seconds(3)),
            "backoff": self.maybe(0.15, self.random.choice([self.seconds(), self.seconds(), 60])),
        }

    def shape_options(self, kind, count, is_timed):
        if kind == "group":
            return {"own_task": is_timed}
        if kind in (*TIMEOUTS, "hedge"):
            return {"seconds": self.seconds(3)}
        if kind in ("race", "wait"):
            return {"takes": self.random.randint(1, count)}
        if kind == "gather":
            return {"return_exceptions": bool(self.maybe(0.5))}
        if kind == "saga":
            return {"undo_first": self.maybe(0.5), "seconds": self.seconds(), "failures": self.maybe(0.15, 1) or 0}
        return {}


def program(seed):
    """A graph. Its first node ends with a pause, so that all of it is replayed. Every fourth is a subgraph."""
    generator = _Generator(seed)
    body = generator.timed_branches() if seed % 10 == 9 else generator.part(generator.random.choice([2, 2, 3]))
    return _graph_around(generator, body, seed)


def program_with_deadlines(seed):
    generator = _Generator(seed)
    generator.nests, generator.hedges, generator.has_ties = True, False, False
    return _graph_around(generator, generator.deadlines(generator.random.choice([2, 2, 3])), seed)


def program_that_does_not_wait(seed):
    """It goes on as soon as it has cancelled a task."""

    def hasty(part):
        options = {**part.options, "waits": False} if part.kind == "cancel" else part.options
        return part._replace(options=options, parts=tuple(map(hasty, part.parts)))

    return hasty(program_with_deadlines(seed))


def _graph_around(generator, body, seed):
    ending = Part("pause", "end", {"eager": False, "timeout": None})
    nodes = [Part("sequence", "node", {}, (body, generator.part(1), ending))]
    graph = generator.graph("graph", [*nodes, generator.part(1)] if generator.maybe(0.2) else nodes)
    return generator.graph("parent", [graph]) if seed % 4 == 3 else graph


# For programs written by hand


def shape(kind, *parts, **options):
    return Part(kind, f"{kind} of {parts[0].name}", options, parts)


def saga(*parts, undo_first=False, seconds=0.1, failures=0):
    return shape("saga", *parts, undo_first=undo_first, seconds=seconds, failures=failures)


def effect(name, seconds=0.1, *, failures=0, backoff=None, sync=False):
    options = {"seconds": seconds, "failures": failures, "backoff": backoff, "sync": sync, "timeout": None}
    return Part("step", f"step {name}", options)


def pause(name, *, eager=False):
    return Part("pause", f"pause {name}", {"eager": eager, "timeout": None})


def sleep(name, seconds):
    return Part("sleep", f"sleep {name}", {"seconds": seconds})
