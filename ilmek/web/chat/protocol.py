"""What a chat protocol must be able to say."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ilmek import Pending
from ilmek.web.chat.turns import ToolUse

Chunks = Iterable[dict[str, Any]]


class Ending(NamedTuple):
    status: str
    pauses: list[Pending]  # those that the reader may answer
    output: dict[str, Any]
    error: str | None


class Protocol(ABC):
    """Spells the parts of a reply. No text is open at `end`, and a call comes before its result or its approval."""

    headers: Mapping[str, str] = {}
    trailer = b""

    def opening(self) -> Chunks:
        return ()

    def begin(self, reply_id: str) -> Chunks:
        """`reply_id` is the same for a reader who reconnects."""
        return ()

    @abstractmethod
    def text_start(self, id: str) -> Chunks: ...

    @abstractmethod
    def text(self, id: str, text: str) -> Chunks: ...

    @abstractmethod
    def text_end(self, id: str) -> Chunks: ...

    @abstractmethod
    def tool_call(self, use: ToolUse) -> Chunks: ...

    @abstractmethod
    def tool_result(self, call_id: str, result: object) -> Chunks: ...

    @abstractmethod
    def notice(self, name: str, payload: object) -> Chunks:
        """Data for the application, which a stock client passes on."""

    @abstractmethod
    def end(self, ending: Ending) -> Chunks: ...
