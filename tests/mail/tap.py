"""A `Tap` whose hook also sees the writes of mail."""

import inspect

from ilmek.storage import Attachments, DetailedRows, Mailboxes, Parents, WaitingInputs
from tests.faults.tap import Tap

KINDS = {kind.__name__: kind for kind in (Attachments, Mailboxes, WaitingInputs, Parents)}


class _Facade:
    """A backend on which "write_signal of Mailboxes" names an extension's method."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        method, _, kind = name.partition(" of ")
        return getattr(self._backend.extension(KINDS[kind]) if kind else self._backend, method)


def _forwarding(kind):
    def method(name):
        if inspect.iscoroutinefunction(getattr(kind, name)):
            return lambda self, *args, **kwargs: self.tap._forward(f"{name} of {kind.__name__}", args, kwargs)
        return lambda self, *args: getattr(self.tap.backend, f"{name} of {kind.__name__}")(*args)

    return type(kind.__name__, (kind,), {name: method(name) for name in kind.__abstractmethods__})


_FORWARDING = [_forwarding(kind) for kind in KINDS.values()]


def with_mail(tap):
    """Give any `Tap` the extensions of mail."""
    made = [kind() for kind in _FORWARDING]
    for each in made:
        each.tap = tap
    tap.backend, tap.extensions = _Facade(tap.backend), lambda: [DetailedRows(), *made]
    return tap


def mail_tap(backend, hook=None):
    return with_mail(Tap(backend, hook))
