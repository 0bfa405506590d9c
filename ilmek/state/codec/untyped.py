"""JSON for values whose declared type is not at hand."""

import functools
from typing import Any

from pydantic import AliasChoices, AliasPath
from pydantic_core import from_json, to_json, to_jsonable_python

from ilmek.errors import GraphError, IlmekError, SerializationError
from ilmek.state.classes import COLLECTIONS, field_names, members
from ilmek.state.codec.declared import codec_for, plain_codec
from ilmek.state.codec.limits import MAX_BYTES, check_limits, too_large
from ilmek.state.codec.remarks.form import KEY, SURROGATE, escape_key, has_escaped_keys, has_remarks, stripped
from ilmek.state.codec.remarks.writing import writable
from ilmek.state.codec.shape import no_json_form
from ilmek.state.pydantic_internals.models import declared_fields, is_lazy_iterable, is_root_model
from ilmek.state.readonly.frozen import plain_type
from ilmek.state.refusal import Refusal, Unstorable, path


@functools.lru_cache(maxsize=4096)
def json_name(name: str) -> str:
    """A channel's or a node's name as a JSON string. The same few are written in every checkpoint."""
    return to_json(name).decode()


def shown_json(value: object, where: str) -> str:
    """The JSON form of a payload, which is only shown and so need not come back as it was."""
    try:
        iterator = check_limits(value)
        if iterator is not None and not is_lazy_iterable(type(iterator)):
            raise Unstorable(f"has no JSON form: it holds a {type(iterator).__name__}. Make a list of it first")
        try:
            text = _shown(value)
        except Exception:
            try:
                text = _shown(writable(value, keep_bytes=True))
            except Exception as error:
                raise no_json_form(value, error) from error
        if len(text) > MAX_BYTES:
            raise too_large()
        return text.decode()
    except Refusal as refusal:
        raise refusal.error(where) from refusal.__cause__


def _shown(value: object) -> bytes:
    return to_json(value, by_alias=False, bytes_mode="base64", inf_nan_mode="null")


def encode_by_own_type(value: object) -> str | None:
    """JSON that the right declared type would read back as this value, or `None` if no type would."""
    try:
        return _encode(value, "the value", aliases=False)
    except IlmekError:
        return None


def encode_answer(value: object, typed: bool, where: str) -> str:
    """An answer's JSON: plain if the pause has no type, else in the shape that the type's schema describes."""
    text = _encode(value, where, aliases=True) if typed else plain_codec().encode(value, where)[0]
    return to_json(_as_answer(text, where)).decode() if has_remarks(text) else text


def _encode(value: object, where: str, aliases: bool) -> str:
    try:
        check_limits(value)
        text = to_json(_form(value, where, (), aliases))
        if len(text) > MAX_BYTES:
            raise too_large()
    except Refusal as refusal:
        raise refusal.error(where) from refusal.__cause__
    except ValueError as error:
        raise SerializationError(f"{where} has no JSON form ({error}). Use plain data or a model") from error
    return text.decode()


def _form(value: Any, where: str, steps: tuple[object, ...], aliases: bool) -> Any:
    """Plain JSON data, in which each part has made the round trip through its own class."""
    cls = plain_type(value)
    if (cls is str and not SURROGATE.search(value)) or cls is bool or value is None:
        return value
    if isinstance(value, COLLECTIONS):
        return [_form(item, where, (*steps, index), aliases) for index, item in enumerate(value)]
    if isinstance(value, dict):
        for key in value:
            _form(key, where, (*steps, key), aliases)
        keys = to_jsonable_python(dict.fromkeys(map(escape_key, value)), bytes_mode="base64")
        if len(keys) != len(value):
            raise Unstorable("cannot be stored: two keys of a dict are the same in JSON. Use keys of one type")
        items = (_form(item, where, (*steps, key), aliases) for key, item in value.items())
        return dict(zip(keys, items, strict=True))
    place = f"{where}, at {path(steps)}," if steps else where
    try:
        codec = codec_for(cls, place)
        text, decoded = codec.encode(value, place)
    except GraphError as error:
        raise SerializationError(f"{place} is a {cls.__name__}, which has no JSON form. Use plain data") from error
    if not aliases:
        return from_json(text)
    form = _as_answer(text, place)
    if f'"{KEY}":["bytes",' in text and codec.decode(to_json(form).decode(), place) != decoded:
        raise SerializationError(
            f"{place} holds bytes that are not UTF-8, and would come back as other bytes; "
            'give the model ser_json_bytes="base64" and val_json_bytes="base64"'
        )
    return form if codec.shape.writes_aliases else _aliased(decoded, form)


def _as_answer(text: str, where: str) -> Any:
    """An answer is checked against a JSON Schema and may come from any client, so it holds no remark."""
    data = stripped(text)
    if (has_escaped_keys(text) and _has_escaped_key(data)) or f'"{KEY}":["str",' in text:
        raise SerializationError(
            f'{where} has a lone surrogate, or a key that starts with "{KEY}", which an answer cannot hold; '
            "drop it and answer again"
        )
    return data


def _has_escaped_key(data: Any) -> bool:
    if type(data) is dict:
        return any(key.startswith(KEY) or _has_escaped_key(item) for key, item in data.items())
    return type(data) is list and any(map(_has_escaped_key, data))


def _aliased(value: Any, form: Any) -> Any:
    """The value's JSON data with each field under the name that validation takes."""
    if is_root_model(type(value)):
        return _aliased(value.root, form)
    names = field_names(plain_type(value))
    if names is not None and isinstance(form, dict):
        held = members(value, names)
        return {_input_name(type(value), name): _aliased(held.get(name), item) for name, item in form.items()}
    if isinstance(value, dict) and isinstance(form, dict) and len(value) == len(form):
        return dict(zip(form, map(_aliased, value.values(), form.values()), strict=True))
    if isinstance(value, COLLECTIONS) and isinstance(form, list) and len(value) == len(form):
        return list(map(_aliased, value, form))
    return form


def _input_name(cls: type, name: str) -> str:
    field = declared_fields(cls).get(name)
    if field is None or getattr(cls, "model_config", {}).get("validate_by_alias") is False:
        return name
    return next(iter(flat_aliases(field.validation_alias)), name)


def flat_aliases(alias: str | AliasPath | AliasChoices | None) -> list[str]:
    """The single keys that a validation alias accepts."""
    if isinstance(alias, AliasChoices):
        return [key for choice in alias.choices for key in flat_aliases(choice)]
    if isinstance(alias, AliasPath):
        return [str(alias.path[0])] if len(alias.path) == 1 else []
    return [] if alias is None else [alias]
