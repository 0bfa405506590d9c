"""Channels from a model, reducers, updates, the read-only guard and the JSON codec. Nothing here does I/O."""

from ilmek.state.channels.delta import Delta
from ilmek.state.channels.sharing import Sharing
from ilmek.state.channels.writes import Writes
from ilmek.state.codec.declared import Codec, codec_for, input_codec, result_codec
from ilmek.state.codec.iterators import rereadable
from ilmek.state.codec.limits import MAX_BYTES, check_limits
from ilmek.state.codec.remarks.form import converted, has_remarks, plain_json, without_remarks
from ilmek.state.codec.results import Salvaged, salvage
from ilmek.state.codec.untyped import encode_answer, encode_by_own_type, json_name, shown_json
from ilmek.state.edits.diff import UnknownEdit, apply_edit
from ilmek.state.edits.references import WORTH_REFERRING, has_references, with_references, without_references
from ilmek.state.hints import parameter_annotation, peel
from ilmek.state.markers import ABSENT, Append, LastWrite, Lossy, Merge, Overwrite, Reduce, Remove, Update, Upsert
from ilmek.state.readonly.frozen import plain_type
from ilmek.state.refusal import PastLimit, Refusal, WrongTypeError
from ilmek.state.schema import Schema
from ilmek.state.values import Values

__all__ = [
    "ABSENT",
    "MAX_BYTES",
    "WORTH_REFERRING",
    "Append",
    "Codec",
    "Delta",
    "LastWrite",
    "Lossy",
    "Merge",
    "Overwrite",
    "PastLimit",
    "Reduce",
    "Refusal",
    "Remove",
    "Salvaged",
    "Schema",
    "Sharing",
    "UnknownEdit",
    "Update",
    "Upsert",
    "Values",
    "Writes",
    "WrongTypeError",
    "apply_edit",
    "check_limits",
    "codec_for",
    "converted",
    "encode_answer",
    "encode_by_own_type",
    "has_references",
    "has_remarks",
    "input_codec",
    "json_name",
    "parameter_annotation",
    "peel",
    "plain_json",
    "plain_type",
    "rereadable",
    "result_codec",
    "salvage",
    "shown_json",
    "with_references",
    "without_references",
    "without_remarks",
]
