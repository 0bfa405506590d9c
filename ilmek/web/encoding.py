"""Values as the JSON of a reply. A thread may hold any bytes, any text and any float, and must still be readable."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from fastapi import Response
from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None, media_type: str = "application/json"
) -> Response:
    return Response(encode(value), status, {**_HEADERS, **(headers or {})}, media_type)


def encode(value: object) -> bytes:
    try:
        return to_json(value, inf_nan_mode="strings", bytes_mode="base64")
    except ValueError:  # a lone surrogate, which only an escape can carry
        return json.dumps(_plain(value), separators=(",", ":")).encode()


def state_as_json(state: BaseModel, fields: Collection[str] | None = None) -> dict[str, Any]:
    """All of the state, or these fields, under their names and not their aliases."""
    include = None if fields is None else set(fields)
    try:
        dumped = state.model_dump(mode="json", include=include, by_alias=False, warnings=False)
    except ValueError:  # binary data, which a model dumps only if it is configured to
        dumped = _plain(state.model_dump(include=include, by_alias=False, warnings=False))
    # A model's own serializer may ignore `include`.
    return dumped if include is None else {name: value for name, value in dumped.items() if name in include}


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if isinstance(value, str) else to_jsonable_python(value, bytes_mode="base64", fallback=str)
