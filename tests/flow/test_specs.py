import copy
import json
from datetime import date

import pytest
from pydantic import ValidationError

from ilmek import GraphError, GraphSpec, LimitError, from_spec, resume, run, to_spec
from tests.support.graphs import one_node


def asks(config):
    async def node(state, ctx):
        return {config["into"]: await ctx.interrupt()}

    return node


REGISTRY = {"write": lambda config: lambda state: config, "ask": asks}

DOCUMENT = {
    "name": "triage",
    "channels": {"score": {}, "log": {"reducer": "append"}, "facts": {"reducer": "merge"}},
    "nodes": [
        {"id": "rate", "type": "ask", "config": {"into": "score"}},
        {"id": "high", "type": "write", "config": {"log": "high", "facts": {"b": None}}},
        {"id": "low", "type": "write"},
    ],
    "edges": [
        {"from": "START", "to": "rate"},
        {"from": "rate", "to": "high", "when": {"channel": "score", "gt": 5}},
        {"from": "rate", "to": "low", "when": {"channel": "score", "eq": None}},
        {"from": "high", "to": "__end__", "when": None},
    ],
}


def changed(*path, to):
    document = holder = copy.deepcopy(DOCUMENT)
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = to
    return document


def logging_nodes(names, edges, **channels):
    nodes = [{"id": name, "type": "write", "config": {"log": name}} for name in names]
    channels = {"log": {"reducer": "append"}, **channels}
    edges = [dict(zip(("from", "to", "when"), edge, strict=False)) for edge in edges]
    return from_spec({"name": "g", "channels": channels, "nodes": nodes, "edges": edges}, REGISTRY)


async def test_a_graph_from_a_spec_pauses_and_is_resumed_by_another_made_from_its_json(on):
    first = from_spec(DOCUMENT, REGISTRY)
    paused = await run(first, {"facts": {"a": 1}}, **on)
    assert paused.state.model_dump() == {"score": None, "log": [], "facts": {"a": 1}}
    second = from_spec(GraphSpec.model_validate_json(to_spec(first).model_dump_json()), REGISTRY)
    done = await resume(second, 7, **on)
    assert done.state.model_dump() == {"score": 7, "log": ["high"], "facts": {"a": 1, "b": None}}


def test_to_spec_gives_the_same_document_back():
    spec = to_spec(from_spec(DOCUMENT, REGISTRY))
    assert spec == GraphSpec.model_validate(DOCUMENT) == to_spec(from_spec(spec, REGISTRY))
    assert spec.model_dump() == json.loads(spec.model_dump_json()) == DOCUMENT
    assert spec.model_dump(exclude_none=True)["edges"][2]["when"] == {"channel": "score", "eq": None}


@pytest.mark.parametrize("as_model", [False, True])
async def test_no_later_change_reaches_the_graph_or_its_document(as_model):
    def greedy(config):
        config["facts"].clear()
        return lambda state: {"log": "ran"}

    document = changed("edges", to=[{"from": "START", "to": "high", "when": {"channel": "score", "in": [None]}}])
    document["nodes"] = document["nodes"][1:2]
    expected = copy.deepcopy(document)
    given = GraphSpec.model_validate(document) if as_model else document
    g = from_spec(given, {"write": greedy})
    (given.edges[0].when if as_model else given["edges"][0]["when"])["in"].clear()
    to_spec(g).edges[0].when["in"].clear()
    to_spec(g).nodes.clear()
    assert to_spec(g).model_dump() == expected
    assert (await run(g)).state.log == ["ran"]


def test_a_model_that_was_edited_is_checked_again_and_keeps_its_edits():
    spec = GraphSpec.model_validate(DOCUMENT)
    spec.nodes[2].config["log"] = "low"
    assert to_spec(from_spec(spec, REGISTRY)).nodes[2].config == {"log": "low"}
    spec.nodes[2].config["log"] = print
    with pytest.raises(GraphError, match="not JSON"):
        from_spec(spec, REGISTRY)


def test_to_spec_refuses_a_graph_that_holds_code():
    with pytest.raises(GraphError, match="never holds code"):
        to_spec(one_node(lambda state: None))


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("nodes", 0, "type"), "os.system", ['node "rate"', 'unknown type "os.system"', '"write", "ask"']),
        (("channels", "log", "reducer"), "sum", ["channels.log", '"sum"', '"last_write", "append", "merge"']),
        (("channels", "log"), "append", ["channels.log", "should be an object"]),
        (("edges", 1, "when", "channel"), "scor", ["edges[1].when", '"scor"', '"score", "log", "facts"']),
        (("edges", 1, "when"), {"channel": "score", "gte": 1}, ['"gte"', "eq, neq, in, gt, lt, truthy"]),
        (("edges", 1, "when", "lt"), 9, ["one operator", "gt and lt"]),
        (("edges", 1, "when"), {"channel": "score"}, ["one operator"]),
        (("edges", 1, "when"), {}, ['"channel"']),
        (("edges", 1, "when"), "score > 5", ["edges[1].when", "should be an object"]),
        (("edges", 1, "when"), {"channel": "score", "in": "abc"}, ["takes a list"]),
        (("edges", 1, "when"), {"channel": "score", "truthy": "false"}, ["true or false"]),
        (("edges", 1, "when", "gt"), None, ["a number or a string"]),
        (("edges", 1, "when", "gt"), "5", ["drop the quotes"]),
        (("edges", 1, "to"), "hihg", ["edges[1].to", 'did you mean "high"', '"END"']),
        (("edges", 1, "to"), "START", ["leads to START"]),
        (("edges", 1), {"from": "rate"}, ["edges[1].to is missing"]),
        (("edges", 1, "wehn"), {}, ['unknown key "wehn"', '"from", "to", "when"']),
        (("edges", 0, "from"), "low", ['"from": "START"']),
        (("node",), [], ['did you mean "nodes"']),
        (("nodes", 2, "id"), "high", ['already has a node "high"']),
        (("nodes", 2, "id"), 2, ["nodes[2].id", "string"]),
        (("nodes", 0, "config"), {}, ['node "rate"', "config"]),
        (("nodes", 0, "config", "into"), date(2030, 1, 2), ["nodes[0].config.into", "date is not JSON"]),
        (("nodes", 0, "config", "into"), float("nan"), ["finite"]),
    ],
)
def test_a_mistake_is_named_with_what_is_known(path, value, words):
    with pytest.raises(GraphError) as caught:
        from_spec(changed(*path, to=value), REGISTRY | {"ask": lambda config: config["into"] and asks(config)})
    assert [word for word in words if word not in str(caught.value)] == []


def test_the_model_refuses_as_pydantic_does_and_describes_itself():
    with pytest.raises(ValidationError, match='unknown reducer "sum"'):
        GraphSpec.model_validate(changed("channels", "log", "reducer", to="sum"))
    for mode in ("validation", "serialization"):
        assert GraphSpec.model_json_schema(mode=mode)["$defs"]["EdgeSpec"]["required"] == ["from", "to"]


def test_text_and_a_registry_of_bare_nodes_are_explained():
    with pytest.raises(GraphError, match=r"json\.loads"):
        from_spec(json.dumps(DOCUMENT), REGISTRY)
    with pytest.raises(GraphError, match="must return the node's function"):
        from_spec(DOCUMENT, REGISTRY | {"write": lambda state: {}})


def test_a_document_that_contains_itself_or_explodes_is_refused():
    loop, bomb = [], ["x"]
    loop.append(loop)
    for _ in range(60):
        bomb = [bomb, bomb]
    for value in (loop, bomb):
        with pytest.raises(LimitError):
            from_spec(changed("nodes", 0, "config", "into", to=value), REGISTRY)


@pytest.mark.parametrize(
    ("operator", "operand", "passing", "failing"),
    [
        ("eq", None, [None], [0, False, "", []]),
        ("eq", 0, [0, 0.0], [None, False, "0"]),
        ("eq", False, [False], [None, 0]),
        ("eq", {"a": [1]}, [{"a": [1.0]}], [{"a": [True]}, {}]),
        ("neq", "", [None, "x"], [""]),
        ("in", [1, None, ["a"]], [1, None, ["a"]], [True, "a", {}]),
        ("in", [], [], [None, []]),
        ("gt", 0, [0.5], [0, -1, None]),
        ("lt", 0, [-1], [0, None]),
        ("lt", "2030-01-02", ["2029-12-31"], ["2030-01-02"]),
        ("truthy", True, [1, "x", [0]], [None, 0, "", [], {}]),
        ("truthy", False, [None, 0, []], [True]),
    ],
)
async def test_operators(operator, operand, passing, failing):
    g = logging_nodes(["a"], [("START", "a", {"channel": "x", operator: operand})], x={})
    taken = [bool((await run(g, {"x": value})).state.log) for value in passing + failing]
    assert taken == [True] * len(passing) + [False] * len(failing)


async def test_ordering_values_of_different_kinds_names_the_channel():
    with pytest.raises(GraphError, match='string in channel "x"'):
        await run(logging_nodes(["a"], [("START", "a", {"channel": "x", "gt": 5})], x={}), {"x": "7"})


@pytest.mark.parametrize("spelling", ["{}", "__{}__"])
async def test_start_and_end_as_people_spell_them(spelling):
    for case in (str.lower,) if "_" in spelling else (str.lower, str.upper, str.title):
        start, end = (spelling.format(case(word)) for word in ("start", "end"))
        assert (await run(logging_nodes(["a"], [(start, "a"), ("a", end)]))).state.log == ["a"]


async def test_a_node_named_start_or_end_stays_a_node():
    g = logging_nodes(["start", "end"], [("START", "start"), ("start", "end"), ("end", "END")])
    assert (await run(g)).state.log == ["start", "end"]
    g = logging_nodes(["START", "END"], [("__start__", "START"), ("START", "END"), ("END", "__end__")])
    assert (await run(g)).state.log == ["START", "END"]
    with pytest.raises(GraphError, match='did you mean "End"'):
        logging_nodes(["End"], [("START", "end")])


@pytest.mark.filterwarnings("error")
async def test_channels_may_have_the_names_that_people_give_them(on):
    names = [
        "first name",
        "çay",
        "名前",
        "copy",
        "json",
        "schema",
        "register",
        "model_name",
        "class",
        "self",
        "1",
        "a.b",
    ]
    document = {
        "name": "g",
        "channels": {name: {} for name in names},
        "nodes": [{"id": "a", "type": "ask", "config": {"into": "copy"}}],
        "edges": [{"from": "START", "to": "a", "when": {"channel": "json", "eq": None}}],
    }
    await run(from_spec(document, REGISTRY), {"first name": "Ada"}, **on)
    state = (await resume(from_spec(document, REGISTRY), "text", **on)).state
    expected = dict.fromkeys(names) | {"first name": "Ada", "copy": "text"}
    assert state.model_dump() == {name: getattr(state, name) for name in names} == expected


@pytest.mark.parametrize("name", ["_id", "__base__", "model_config", "model_dump", "model_fields"])
def test_a_channel_name_that_pydantic_keeps_is_refused(name):
    with pytest.raises(GraphError, match=f'"{name}".*rename it'):
        from_spec(changed("channels", name, to={}), REGISTRY)
