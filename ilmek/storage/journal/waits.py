"""What is stored of a pause or a timer."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from pydantic_core import from_json, to_json

# Fields that the first release does not know. It refuses the thread, and so takes no answer that it cannot check.
_NEWER = ("eager", "code", "assignees", "exclude", "signed", "signal", "child")


class Wait(NamedTuple):
    """A pause, or with no token a timer or a wait for mail."""

    id: str
    node: str
    key: str
    order: list[int]  # sorts the thread's waits into task order
    created_at: int
    deadline: int | None
    token: str = ""
    payload: Any = None
    answer_schema: dict[str, Any] | None = None
    rejected: str | None = None
    rejected_request: str | None = None
    eager: bool = False  # its task continues as soon as it is answered or due, even beside a step in flight
    code: str = ""  # a digest of the code that asked
    assignees: Sequence[str] = ()  # empty if anyone may answer
    exclude: Sequence[str] = ()
    signed: bool = False  # the node wants to know who answered
    signal: str = ""  # the name that it waits for
    child: str = ""  # the id of the thread that it waits for

    def dump(self) -> str:
        fields = self._asdict()
        for name in _NEWER:
            if not fields[name]:
                del fields[name]
        return to_json(fields).decode()

    def dump_for_inbox(self) -> str:
        """Without the newer fields: one row that the first release cannot read would break its whole listing.

        No listing reads `order`, so the people whom a pause names are stored in its place.
        """
        fields = self._asdict()
        if self.assignees or self.exclude:
            fields["order"] = {"assignees": self.assignees, "exclude": self.exclude}
        return to_json(fields, exclude=set(_NEWER)).decode()

    @classmethod
    def load_from_inbox(cls, text: str) -> "Wait":
        wait = cls.load(text)
        if not isinstance(people := cast(object, wait.order), dict):
            return wait
        return wait._replace(order=[], assignees=people["assignees"], exclude=people["exclude"])

    @classmethod
    def load(cls, text: str) -> "Wait":
        """Fields that newer code has added are ignored."""
        fields = from_json(text)
        for unknown in fields.keys() - cls._fields:
            del fields[unknown]
        return cls(**fields)

    def opened(self, token: str, now: int) -> "Wait":
        """The same question under a new token, with its deadline counted from now."""
        deadline = None if self.deadline is None else now + self.deadline - self.created_at
        return self._replace(token=token, created_at=now, deadline=deadline)

    def is_due(self, now: int) -> bool:
        return self.deadline is not None and self.deadline <= now
