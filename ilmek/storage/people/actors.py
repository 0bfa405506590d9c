"""Who makes a call, and checks on the names and labels that callers give."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from ilmek.arguments import checked_name
from ilmek.errors import ArgumentError, LimitError

MAX_LABELS = 20
MAX_NAMES = 10_000
NO_LABELS: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True, slots=True, init=False)
class Actor:
    """A person or a service, as the application has authenticated it. Only `id` is stored.

    `operator` is for the application to read: it gives no right to answer a pause.
    """

    id: str
    groups: tuple[str, ...]
    operator: bool

    def __init__(self, id: str, groups: Iterable[str] = (), operator: bool = False) -> None:
        if not isinstance(operator, bool):
            raise ArgumentError(f"operator must be True or False, not {operator!r}")
        object.__setattr__(self, "id", checked_name(id, "an actor's id"))
        object.__setattr__(self, "groups", checked_names(groups, "groups"))
        object.__setattr__(self, "operator", operator)


def names_of(actor: Actor) -> set[str]:
    """What `assignees` and `exclude` may call this actor."""
    return {actor.id, *actor.groups}


def checked_actor(actor: object, what: str = "by") -> Actor | None:
    if actor is None or isinstance(actor, Actor):
        return actor
    if not isinstance(actor, str):
        raise ArgumentError(f"{what} must be a str or an Actor, not {type(actor).__name__}; pass the user's id as text")
    return Actor(checked_name(actor, what))


def checked_names(names: object, what: str) -> tuple[str, ...]:
    """Each once, in the order given. A lone `str` is one name, and not its letters."""
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Iterable) or isinstance(names, bytes):
        raise ArgumentError(f"{what} must be a list of str, not {type(names).__name__}")
    found: dict[str, None] = {}
    for count, name in enumerate(names, 1):
        if count > MAX_NAMES:
            raise LimitError(f"{what} has more than the limit of {MAX_NAMES:,} names")
        found[checked_name(name, f"a name in {what}")] = None
    return tuple(sorted(found) if isinstance(names, set | frozenset) else found)


def checked_labels(labels: object) -> Mapping[str, str]:
    if labels is None:
        return NO_LABELS
    if not isinstance(labels, Mapping):
        raise ArgumentError(f'labels must be a dict such as {{"tenant": "acme"}}, not {type(labels).__name__}')
    if len(labels) > MAX_LABELS:
        raise LimitError(f"a thread may have {MAX_LABELS} labels, not {len(labels):,}; keep the rest in its state")
    return {
        checked_name(name, "a label's name"): "" if value == "" else checked_name(value, f'the label "{name}"')
        for name, value in labels.items()
    }
