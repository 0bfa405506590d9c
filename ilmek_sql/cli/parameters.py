"""Durations, statuses and JSON values, as people type them."""

import codecs
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args, get_type_hints

import click
from pydantic_core import from_json

from ilmek import Actor, ThreadInfo

F = TypeVar("F", bound=Callable[..., Any])

STATUSES: tuple[str, ...] = get_args(get_type_hints(ThreadInfo)["status"])
FINISHED = ("done", "cancelled")
COUNT = click.IntRange(min=1)

_STATUS_WORDS = {status: (status,) for status in STATUSES} | {
    "failed": ("error", "aborted", "stalled"),
    "unfinished": tuple(status for status in STATUSES if status not in FINISHED),
    "paused": ("interrupted",),
    "canceled": ("cancelled",),
}
_SECONDS_IN = {
    unit: seconds
    for units, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3_600,
        "d day days": 86_400,
        "w wk week weeks": 604_800,
    }.items()
    for unit in units.split()
}
_DURATION_PART = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*([A-Za-z]+)[\s,]*")
_LONGEST_QUOTED = 60


def seconds(text: str) -> float:
    """A duration in which a bare number means seconds."""
    return duration(f"{text}s" if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) else text)


def duration(text: str) -> float:
    """A duration with its unit: someone who deletes threads older than "30" may well mean days."""
    if text == "0":
        return 0.0
    total, position = 0.0, 0
    while part := _DURATION_PART.match(text, position):
        # A capital M is months to many tools.
        if part[2] == "M" or (size := _SECONDS_IN.get(part[2].lower())) is None:
            break
        total, position = total + float(part[1]) * size, part.end()
    if not text or position < len(text):
        raise click.BadParameter(
            f'"{text}" is not a duration; give a number and a unit (s, m for minutes, h, d or w), as in 30d or 1h30m'
        )
    return total


def statuses(text: str) -> list[str]:
    words = re.findall(r"[^,\s]+", text.lower()) or [text]
    for word in words:
        if word not in _STATUS_WORDS:
            raise click.BadParameter(
                f'"{word}" is not a status; use {", ".join(STATUSES)}, or the groups failed and unfinished'
            )
    return [status for word in words for status in _STATUS_WORDS[word]]


def label_pairs(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        name, mark, value = text.partition("=")
        if not mark or not name:
            raise click.BadParameter(f'"{text}" is not a label; write its name and value, as in tenant=acme')
        if labels.setdefault(name, value) != value:
            raise click.BadParameter(f'"{name}" is given twice, and a label has one value')
    return labels


def label_option(help: str) -> Callable[[F], F]:
    return click.option("--label", "labels", multiple=True, callback=label_pairs, metavar="NAME=VALUE", help=help)


def by_option(work: F) -> F:
    return click.option("--by", metavar="NAME", help="Who does this, for the journal.")(work)


def group_option(work: F) -> F:
    return click.option("--group", "groups", multiple=True, metavar="NAME", help="A group of theirs; repeatable.")(work)


def actor_of(name: str | None, groups: Sequence[str], option: str) -> Actor | None:
    if name is None and groups:
        raise click.UsageError(f"--group goes with {option} NAME.")
    return None if name is None else Actor(name, groups)


def json_value(text: str, what: str) -> Any:
    data = sys.stdin.buffer.read().removeprefix(codecs.BOM_UTF8) if text == "-" else os.fsencode(text)
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise click.ClickException(f"{what} is not JSON ({error}); {_how_to_write(text)}") from None


def _how_to_write(text: str) -> str:
    if text == "-":
        return 'standard input must hold one value in UTF-8, such as "yes", with no comment, trailing comma or NaN'
    if literal := {"true": "true", "false": "false", "none": "null", "null": "null"}.get(text.lower()):
        return f"""write {literal}, or '"{text}"' for a string"""
    if text.lstrip().startswith(("{", "[")):
        return """put it in single quotes, and its keys and strings in double quotes: '{"note": "yes"}'"""
    example = text if len(text) <= _LONGEST_QUOTED else "yes"
    return (
        f"a string needs double quotes inside the shell's own: {shlex.quote(json.dumps(example, ensure_ascii=False))}"
    )
