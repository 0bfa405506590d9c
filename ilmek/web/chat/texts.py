"""A reply's tokens as parts of text. A step that is tried again emits from its start, and no protocol can erase."""

from dataclasses import dataclass, field

from ilmek.events import Token
from ilmek.web.chat.protocol import Chunks, Protocol

Place = tuple[object, ...]  # a namespace, a task and a step, or the first of those


@dataclass(slots=True)
class _Part:
    id: str
    told: list[str] = field(default_factory=list)
    repeated: int | None = None  # while its step is tried again: how much of `told` has come again
    is_resting: bool = False  # its step has ended, and may yet be tried again


class Texts:
    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self._open: dict[Place, _Part] = {}

    def add(self, token: Token) -> Chunks:
        """What is said again is left out. Other words make a new part, and the client is told which one is void."""
        place, text = (token.ns, token.task, token.step), token.text
        yield from self.end_resting(token.ns, token.task)
        if (part := self._open.get(place)) and part.repeated is not None:
            [told], start = part.told, part.repeated
            if told.startswith(text, start):
                part.repeated += len(text)
                return
            if text.startswith(told[start:]):
                part.repeated, text = None, text[len(told) - start :]
            else:
                yield from self.end(*place)
                yield from self._protocol.notice("retry", {"replaces": part.id})
                text = told[:start] + text
        if (part := self._open.get(place)) is None:
            part = self._open[place] = _Part(f"{token.run_id}-{token.cursor}")
            yield from self._protocol.text_start(part.id)
        part.told.append(text)
        yield from self._protocol.text(part.id, text)

    def begin_step(self, *place: object) -> Chunks:
        if part := self._open.get(place):
            part.told, part.repeated, part.is_resting = ["".join(part.told)], 0, False
        yield from self.end_resting(*place[:2])

    def end_step(self, *place: object) -> None:
        if part := self._open.get(place):
            part.is_resting = True

    def end_resting(self, *task: object) -> Chunks:
        for place in [place for place, part in self._open.items() if part.is_resting and place[:2] == task]:
            yield from self.end(*place)

    def end(self, *within: object) -> Chunks:
        for place in [place for place in self._open if place[: len(within)] == within]:
            yield from self._protocol.text_end(self._open.pop(place).id)
