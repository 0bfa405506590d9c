"""A state model as a set of channels: reading updates, folding them, and restoring what was stored."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

from pydantic import BaseModel
from pydantic_core import from_json, to_json
from typing_extensions import is_typeddict

from ilmek.errors import GraphError, IncompatibleThreadError, InvalidUpdateError
from ilmek.state.channels.cells import Cell, cell_of
from ilmek.state.channels.channel import Channel
from ilmek.state.channels.delta import Delta
from ilmek.state.channels.sharing import Sharing
from ilmek.state.channels.writes import INPUT, Write, Writes, author
from ilmek.state.classes import members
from ilmek.state.codec.declared import plain_codec
from ilmek.state.codec.untyped import flat_aliases
from ilmek.state.fold import Fold, earlier, run_hooks, update_error, with_earlier_channels
from ilmek.state.markers import LastWrite, Update, Upsert
from ilmek.state.pydantic_internals.models import finish_building, generic_origin, is_root_model
from ilmek.state.pydantic_internals.state_model import ModelParts
from ilmek.state.readonly.frozen import FrozenList
from ilmek.state.refusal import Refusal, clip, reasons
from ilmek.state.validator_info import NeedsState
from ilmek.state.values import Layout, S, Values

_UPGRADE = "raise the graph's version and convert the stored state: graph(..., version=, upgrades=)"


class Schema(Generic[S]):
    """All that a graph knows about its state model."""

    def __init__(self, model: type[S]) -> None:
        _check_model(model)
        self.model = model
        parts = ModelParts(model)
        self._channels = {
            name: Channel(name, index, field, parts, model.model_config, f'channel "{name}" of {model.__name__}')
            for index, (name, field) in enumerate(model.model_fields.items())
        }
        self._by_key = {
            alias: channel
            for channel in self._channels.values()
            for alias in flat_aliases(channel.field.validation_alias) + flat_aliases(channel.field.alias)
        } | self._channels
        self._layout = Layout(model, self._channels)
        self._first_hooks = parts.hooks
        self._hooks = [hook for hook in parts.hooks if hook.mode != "before"]
        self._takes_info = any(channel.takes_info for channel in self._channels.values())

    def create(self, input: object) -> Values[S]:
        """The state of a new thread: the first input folded onto the defaults."""
        fold = Fold(self._layout, {}, [])
        # An instance has been through the `before` validators already.
        hooks = self._hooks if isinstance(input, self.model) else self._first_hooks
        if not hooks and not self._layout.has_post_init:
            self._begin(fold, input)
        else:
            is_update = input is None or isinstance(input, Mapping | Update | self.model)
            fields = self._input_fields(input) if is_update else input

            def run(draft: Callable[[], S]) -> Any:
                def build(given: object) -> S:
                    if not fold.updates:  # `finish` calls this again if a validator edits values in place.
                        self._begin(fold, given)
                    return draft()

                return run_hooks(hooks, dict(fields) if isinstance(fields, Mapping) else fields, build)

            fold.finish(run)
        return self._values(fold.cells, {})

    def _begin(self, fold: Fold[S], input: object) -> None:
        update = self.read_input(input)
        missing = [name for name, each in self._channels.items() if each.required and name not in update.by_channel]
        if missing:
            raise InvalidUpdateError(
                f"{INPUT} lacks the required {_channels(missing)} of {self.model.__name__}; "
                "a field with no default must come in a thread's first input"
            )
        fold.updates = [update]
        try:
            for name, channel in self._channels.items():
                write = update.by_channel.get(name)
                if not channel.required and (write is None or not write.replaces):
                    fold.cells[name] = self._start(channel, fold.cells)
                if write is not None:
                    fold.apply(channel, [write])
        except Exception:
            # A `wrap` validator may catch this and try other input.
            fold.updates, fold.cells, fold.changes = [], {}, {}
            raise

    def _start(self, channel: Channel, cells: dict[str, Cell]) -> Cell:
        others = earlier(self._layout, cells, channel) if channel.starts_from_others else {}
        try:
            return with_earlier_channels(self._layout, cells, channel, channel.start, others)  # type: ignore[no-any-return]
        except Refusal as refusal:
            raise update_error(refusal, f'the default of channel "{channel.name}"') from refusal.__cause__

    def read_input(self, input: object) -> Writes:
        """Validate a run's input."""
        return self._read(self._input_fields(input), None)

    def _input_fields(self, input: object) -> Mapping[Any, object]:
        if type(input) is dict:
            return input
        if isinstance(input, self.model):
            held = members(input, tuple(type(input).model_fields))
            return {name: value for name, value in held.items() if name in input.model_fields_set}
        return self._fields(input, None)

    def read_update(self, update: object, node: str, given: object) -> Writes:
        """Validate a node's result. `given` is the node's first argument."""
        if type(update) is dict:
            return self._read(update, node, given)
        if isinstance(update, self.model):
            if update is given:
                return Writes(node, {})
            name = self.model.__name__
            raise InvalidUpdateError(
                f"{author(node)} returned a {name} other than the one it was given, which would double or lose "
                f"writes. Return only what changed: Update({name}, field=value), or a dict"
            )
        return self._read(self._fields(update, node), node, given)

    def _fields(self, update: object, node: str | None) -> Mapping[Any, object]:
        name = self.model.__name__
        if isinstance(update, Update):
            meant = generic_origin(update.func)
            if update.func is self.model or (isinstance(meant, type) and issubclass(self.model, meant)):
                return update.keywords
            other = getattr(update.func, "__name__", type(update.func).__name__)
            raise InvalidUpdateError(f"{author(node)} has an Update of {other}, but the graph's state is {name}")
        if update is None:
            return {}
        if isinstance(update, Mapping):
            return update
        raise InvalidUpdateError(
            f"{author(node)} {'is' if node is None else 'returned'} a {type(update).__name__}, which is not an update. "
            f"Use a dict of channels, Update({name}, field=value) or None"
        )

    def _read(self, fields: Mapping[Any, object], node: str | None, given: object = None) -> Writes:
        writes: dict[str, Write] = {}
        for key, value in fields.items():
            channel = self._by_key.get(key)
            if channel is None:
                raise self._unknown(key, node)
            if channel.name in writes:
                raise InvalidUpdateError(f'{author(node)} wrote channel "{channel.name}" twice, under two of its names')
            # As in `{**dict(state), "x": 1}`, which would otherwise double the list.
            is_written_back = channel.collects and given is not None and value is vars(given).get(channel.name)
            if is_written_back and type(value) is FrozenList and channel.appends:
                continue
            try:
                writes[channel.name] = channel.read(value)
            except Refusal as refusal:
                if is_written_back and value is None:
                    continue
                where = f'the write from {author(node)} to channel "{channel.name}"'
                raise update_error(refusal, where) from refusal.__cause__
        return Writes(node, writes)

    def _unknown(self, key: object, node: str | None) -> InvalidUpdateError:
        name = clip(str(key))
        nearest = difflib.get_close_matches(name, self._by_key, n=1)
        known = clip(", ".join(self._channels), 300) or "none"
        hint = f'did you mean "{nearest[0]}"?' if nearest else f"{self.model.__name__} has: {known}"
        return InvalidUpdateError(f'{author(node)} wrote unknown channel "{name}" ({hint})')

    def load_writes(self, text: str, node: str | None) -> Writes:
        """The inverse of `Writes.dump`."""
        writes = {}
        for name, (form, replaces, data, *removals) in from_json(text).items():
            channel = self._channels.get(name)
            if channel is None:
                raise self._unknown(name, node)
            where = f'the kept write from {author(node)} to channel "{name}"'
            if not replaces and channel.reducer.marker is LastWrite:
                raise InvalidUpdateError(f"{where} was made for a reducer that the channel no longer has")
            if removals and channel.reducer.marker is not Upsert:
                raise InvalidUpdateError(f"{where} has a Remove, and the channel is no longer an Upsert")
            stored = to_json(data)
            try:
                writes[name] = Write(
                    channel.loaded(stored, channel.shape(form).load(stored)), form, bool(replaces), *removals
                )
            except NeedsState:
                writes[name] = Write(
                    cell_of(stored, plain_codec().shape.load(stored)), "json", bool(replaces), *removals
                )
            except Refusal as refusal:
                raise update_error(refusal, where) from refusal.__cause__
        return Writes(node, writes)

    def fold(self, current: Values[S], writes: Sequence[Writes]) -> tuple[Values[S], Delta]:
        """Fold updates in order, run the model validators once, and say what changed."""
        fold = Fold(self._layout, current.cells, writes)
        gathered = fold.gather()
        if self._takes_info:
            for name, channel in self._channels.items():
                if name in gathered:
                    fold.apply(channel, gathered[name])
                fold.recheck(channel)
        else:
            for name, channel_writes in gathered.items():
                fold.apply(self._channels[name], channel_writes)
        if self._hooks:
            fold.validate(self._hooks)
        if not fold.changes:
            return current, Delta()
        delta, growth = fold.delta()
        values = Values(self._layout, fold.cells, current.carried, current.size + growth)
        if self._layout.has_post_init:
            try:
                values.view()  # Runs model_post_init: a state that it refuses must not be committed.
            except Exception as error:
                raise fold.model_error(error) from error
        return values, delta

    def restore(self, document: dict[str, Any], sharing: Sharing | None = None) -> tuple[Values[S], Delta | None]:
        """The state of stored JSON, and the defaults of any new fields, which have yet to be stored.

        With `sharing`, the state is only for viewing.
        """
        restore = Channel.restore if sharing is None else sharing.restore
        carried = {name: to_json(data).decode() for name, data in document.items() if name not in self._channels}
        new = [name for name in self._channels if name not in document]
        self._check_new(new, carried)
        cells: dict[str, Cell] = {}
        for name, channel in self._channels.items():
            if name not in document:
                cells[name] = self._start(channel, cells)
                continue
            try:
                cells[name], filled = with_earlier_channels(
                    self._layout, cells, channel, restore, channel, document[name]
                )
                new += [name] if filled else []
            except Refusal as refusal:
                raise IncompatibleThreadError(
                    f'the stored value of channel "{name}" no longer fits {self.model.__name__}: it {refusal}. '
                    f"Let the field accept it, or {_UPGRADE}"
                ) from refusal.__cause__
        values = self._values(cells, carried)
        if self._layout.has_post_init:
            try:
                values.view()
            except Exception as error:
                raise IncompatibleThreadError(
                    f"{self.model.__name__}.model_post_init refuses the stored state ({reasons(error)}); {_UPGRADE}"
                ) from error
        return values, Delta({name: values.document(name) for name in new}) if new else None

    def _check_new(self, new: list[str], carried: dict[str, str]) -> None:
        model = self.model.__name__
        if new and carried:
            raise IncompatibleThreadError(
                f"{model} lacks the stored {_channels(carried)} and has the new {_channels(new)}, which looks like a "
                f"rename. Keep the old field while adding the new one, or {_UPGRADE}"
            )
        required = [name for name in new if self._channels[name].required]
        if required:
            raise IncompatibleThreadError(
                f"the stored state lacks the required {_channels(required)} of {model}. Add a default, or {_UPGRADE}"
            )

    def _values(self, cells: dict[str, Cell], carried: dict[str, str]) -> Values[S]:
        size = sum([len(name) + 4 + cell.size for name, cell in cells.items()])
        return Values(
            self._layout, cells, carried, size + sum([len(name + text) + 4 for name, text in carried.items()])
        )


def _check_model(model: Any) -> None:
    if not (isinstance(model, type) and issubclass(model, BaseModel)) or model is BaseModel:
        given = model.__name__ if isinstance(model, type) else f"an instance of {type(model).__name__}"
        advice = f". Write `class {given}(BaseModel):`, and give each field a default" if is_typeddict(model) else ""
        raise GraphError(f"the state must be a subclass of pydantic.BaseModel, not {given}{advice}")
    if is_root_model(model):
        raise GraphError(f"the state {model.__name__} is a RootModel; use a BaseModel with a field for each channel")
    try:
        finish_building(model, raise_errors=True)
    except Exception as error:
        raise GraphError(
            f"the state {model.__name__} is not fully defined ({str(error).splitlines()[0]}). Define what it names "
            f"before building the graph, and if that is local to a function, call {model.__name__}.model_rebuild()"
        ) from error


def _channels(names: Iterable[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    return f"channel{'s' if len(quoted) > 1 else ''} {clip(', '.join(quoted), 500)}"
