import re

import pytest

from ilmek import END, START, ArgumentError, from_spec, graph, to_mermaid
from tests.flow.helpers import says
from tests.support.graphs import Log


def label(name):
    text = to_mermaid(graph("g", Log).node(name, says("")).edge(START, name).compile())
    return re.fullmatch(r'flowchart TD\n.*\n    n0\["(.*)"\]\n    __start__ --> n0\n', text)[1]


def test_edges_guards_routers_and_joins_are_drawn():
    def is_big(state):
        return state.n > 9

    builder = graph("g", Log).node("a", says("")).node("end", says("")).node("join", says(""), defer=True)
    builder.edge(START, "a").edge("a", "end", is_big).edge("a", "join", lambda state: True)
    builder.router("end", lambda state: END, ["join", END]).router("join", lambda state: END)
    assert [line.strip() for line in to_mermaid(builder.compile()).splitlines()] == [
        "flowchart TD",
        '__start__(["START"])',
        'n0["a"]',
        'n1["end"]',
        'n2[["join"]]',
        '__end__(["END"])',
        "__start__ --> n0",
        'n0 -.->|"is_big"| n1',
        'n0 -.->|"if"| n2',
        "n1 -.-> n2",
        "n1 -.-> __end__",
        'n2 -.-> r4{"?"}',
    ]


@pytest.mark.parametrize("name", ["end", "çay", "हिन्दी", "fetch_page", "re-check the order"])
def test_an_ordinary_name_is_written_as_it_is(name):
    assert label(name) == name


@pytest.mark.parametrize(
    "name", ['a"]-->b', "`x`", "<b>", "%%{init}%%", "&amp;", "**x**", "_x_", "- x", "1. x", "$$x$$", "a\\nb", "    x"]
)
def test_what_mermaid_would_read_as_syntax_is_escaped(name):
    assert re.fullmatch(r"([a-z0-9]|#\d+;|(?<=;) (?=[a-z]))+", label(name))
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label(name)) == name


def test_line_breaks_control_characters_and_statements_stay_in_the_label():
    assert label("two\nlines") == "two<br>lines"
    assert label("a\x1bb\r") == "a#92;x1bb#92;r"
    assert label("direction LR") == "direction#32;LR"


def test_a_specs_condition_is_the_label_of_its_edge():
    edge = {"from": "START", "to": "END", "when": {"channel": "kind", "eq": "a|b"}}
    g = from_spec({"name": "g", "channels": {"kind": {}}, "nodes": [], "edges": [edge]}, {})
    assert '-.->|"kind #61; #34;a#124;b#34;"| __end__' in to_mermaid(g)


def test_a_builder_is_not_yet_a_graph():
    with pytest.raises(ArgumentError, match="compile"):
        to_mermaid(graph("g", Log))
