"""Channels from a model, reducers, updates, the read-only guard and the JSON codec. Nothing here does I/O."""

from ilmek.state.cells import Delta
from ilmek.state.codec import Codec, codec_for, input_codec, result_codec
from ilmek.state.frozen import plain_type
from ilmek.state.limits import check_limits
from ilmek.state.markers import ABSENT, Append, LastWrite, Lossy, Merge, Overwrite, Reduce, Update
from ilmek.state.refusal import WrongTypeError
from ilmek.state.schema import Schema
from ilmek.state.untyped import encode_answer, encode_by_own_type, json_name, shown_json
from ilmek.state.values import Values
from ilmek.state.writes import Writes

__all__ = [
    "ABSENT",
    "Append",
    "Codec",
    "Delta",
    "LastWrite",
    "Lossy",
    "Merge",
    "Overwrite",
    "Reduce",
    "Schema",
    "Update",
    "Values",
    "Writes",
    "WrongTypeError",
    "check_limits",
    "codec_for",
    "encode_answer",
    "encode_by_own_type",
    "input_codec",
    "json_name",
    "plain_type",
    "result_codec",
    "shown_json",
]
