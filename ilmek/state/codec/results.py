"""A step's result. Its effect has happened, so one that the declared type cannot hold is recorded all the same."""

import hashlib
import re
from typing import NamedTuple

from pydantic_core import from_json, to_json

from ilmek.errors import IlmekError, SerializationError
from ilmek.state.codec.compare import field_annotations
from ilmek.state.codec.declared import Codec
from ilmek.state.codec.limits import MAX_BYTES, check_limits
from ilmek.state.codec.remarks.form import REFUSED, remark, split
from ilmek.state.codec.remarks.writing import writable
from ilmek.state.codec.untyped import encode_by_own_type
from ilmek.state.readonly.frozen import plain_type
from ilmek.state.refusal import Refusal

_RECORDED = "The effect has happened. It is recorded: {} and call recover, which does not repeat the effect"


class Salvaged(NamedTuple):
    """The JSON of a result that its declared type could not hold."""

    text: str

    def read(self, codec: Codec, where: str) -> object:
        """Its value. Until the declared type is mended, raises an error that says how."""
        if not codec.typed:
            advice = _RECORDED.format("add returns=<its type> to the step")
            raise SerializationError(f"{where} is not plain JSON, and nothing says its type. {advice}")
        details, _ = split(from_json(self.text))
        fingerprint, refusal, declare = details.get(REFUSED, (None, None, "<its type>"))
        advice = _RECORDED.format(f"give the step a type that holds it, such as returns={declare} or one with Lossy,")
        if fingerprint is not None and fingerprint == _fingerprint(codec):
            raise SerializationError(f"{refusal}. {advice}")
        try:
            return codec.decode(self.text, where)
        except SerializationError as error:
            raise type(error)(f"{error}. {advice}") from error.__cause__


def salvage(codec: Codec, result: object, refusal: IlmekError) -> Salvaged | None:
    """What to record of a result that `codec.encode` refused; `None` if it has no JSON form at all.

    Where the declared type would read that JSON, but as something else, a remark keeps it from doing so.
    """
    text = encode_by_own_type(result) or _any_json(result)
    if text is None:
        return None
    if not codec.typed:
        return Salvaged(text)
    cls = plain_type(result)
    declare = "<its type>" if cls.__module__ == "builtins" or cls is codec.annotation else cls.__name__
    try:
        codec.shape.load(text)
    except Refusal:
        fingerprint = None
    else:
        fingerprint = _fingerprint(codec)
    detail = [fingerprint, writable(str(refusal)), declare]
    return Salvaged(to_json(remark(REFUSED, detail, from_json(text))).decode())


def _any_json(result: object) -> str | None:
    try:
        if check_limits(result) is not None:  # An iterator may never end.
            return None
        text = to_json(writable(result, keep_bytes=True), by_alias=False, bytes_mode="base64", inf_nan_mode="strings")
        from_json(text)  # An int may be too long to parse.
    except (Refusal, ValueError):
        return None
    return text.decode() if len(text) <= MAX_BYTES else None


def _fingerprint(codec: Codec) -> str:
    """Changes when the declared type does, or the type of a field in it. Addresses and modules play no part."""
    spelt = repr([codec.annotation, *map(field_annotations, codec.shape.classes)])
    return hashlib.sha256(re.sub(r" at 0x\w+|[\w.<>]+\.(?=\w)", "", spelt).encode()).hexdigest()[:16]
