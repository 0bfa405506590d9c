"""Drawing a graph as a Mermaid flowchart."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ilmek.graphs.compiled import Edge, Graph, Router, check_graph
from ilmek.graphs.conditions import Condition
from ilmek.graphs.control import END, START

# Mermaid reads a label as Markdown, then as HTML, and finds directives and keywords even inside quotes. So all but
# letters and digits is escaped, except a lone `_`, `-` or space inside the text. "direction TB" would be a statement.
_SPECIAL = re.compile(r"(?<![^\W_])[_-]|[_-](?![^\W_])|(?<!\S) | (?!\S)|(?<=direction) |[^\w -]")


def to_mermaid(graph: Graph[Any]) -> str:
    """The graph as the text of a Mermaid flowchart. Guards and routers are dotted; a `goto` cannot be seen."""
    check_graph(graph)
    # Names are only ever labels: as an id, `end` is a keyword and most others are not valid.
    ids = {START: START, END: END} | {name: f"n{node.position}" for name, node in graph._nodes.items()}
    ways = [way for exits in graph._exits.values() for way in exits]
    lines = [f'{START}(["START"])']
    for name, node in graph._nodes.items():
        lines.append(f'{ids[name]}[["{_text(name)}"]]' if node.defer else f'{ids[name]}["{_text(name)}"]')
    if any(way.target == END if isinstance(way, Edge) else END in (way.targets or ()) for way in ways):
        lines.append(f'{END}(["END"])')
    for number, way in enumerate(ways):
        lines += _arrows(way, ids, f"r{number}")
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def _arrows(way: Edge | Router, ids: Mapping[str, str], spare_id: str) -> Iterator[str]:
    source = ids[way.source]
    if isinstance(way, Edge):
        arrow = "-->" if way.when is None else f'-.->|"{_text(_title(way.when))}"|'
        yield f"{source} {arrow} {ids[way.target]}"
    elif way.targets is None:
        yield f'{source} -.-> {spare_id}{{"?"}}'
    else:
        yield from (f"{source} -.-> {ids[target]}" for target in dict.fromkeys(way.targets))


def _title(guard: Callable[..., object]) -> str:
    if isinstance(guard, Condition):
        return str(guard)
    name = getattr(guard, "__name__", "")
    return name if name.isidentifier() else "if"


def _text(text: str) -> str:
    return _SPECIAL.sub(lambda match: _escaped(match[0]), text)


def _escaped(character: str) -> str:
    if character == "\n":
        return "<br>"
    category = unicodedata.category(character)
    if category.startswith("M"):  # an accent or a vowel sign, which belongs to its letter
        return character
    # HTML has no way to show a control character.
    return _text(repr(character)[1:-1]) if category in ("Cc", "Cs") else f"#{ord(character)};"
