"""All that ilmek assumes about the shape of Pydantic's core schemas, which is not a stable API."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator

from ilmek.state.frozen import assemble
from ilmek.state.scope import Info

Node = dict[str, Any]

_WRAPPERS = ("function-before", "function-after", "function-wrap")
_RECORDS = ("model", "dataclass", "typed-dict")
_CHILDREN = (
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "arguments_schema"),
    *("lax_schema", "strict_schema", "json_schema", "python_schema", "choices", "steps", "fields"),
    *("computed_fields", "return_schema", "extras_keys_schema", "var_args_schema", "var_kwargs_schema"),
)
_IMPORT_STRING = ("pydantic._internal._validators", "import_string")
# Pydantic's default, UTF-8, cannot hold binary data.
_BASE64 = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}


class Hook(NamedTuple):
    """A user's validator, to be called with the value, and for `wrap` a handler."""

    mode: str
    call: Callable[..., Any]


@dataclass(frozen=True)
class Blueprint:
    """One type's core schema, with the definitions that it refers to and the config that applies to it."""

    node: Node
    definitions: dict[str, Node]
    config: dict[str, Any]
    informed: bool = False  # Whether a validator in it takes `info`.

    def validator(self) -> SchemaValidator:
        """For Python values."""
        return SchemaValidator(self._schema(_eager), self.config)  # type: ignore[arg-type]

    def json_pair(self) -> tuple[SchemaSerializer, SchemaValidator]:
        """What writes the stored JSON, and what reads it."""
        schema, config = self._schema(lambda node: _binary(_eager(node))), _binary_config(self.config)
        return SchemaSerializer(schema, config), SchemaValidator(schema, config)

    def has_iterables(self) -> bool:
        """Whether a validated value may hold a one-shot iterator: a nested model uses its own validator, not ours."""
        return any(node.get("type") == "generator" for node in self._reachable)

    def stores_computed_fields(self) -> bool:
        """Whether a class keeps a value in an excluded field, and writes it as a computed field of that alias."""
        for node in self._reachable:
            computed = {field["property_name"] for field in node.get("computed_fields", ())}
            fields = _nodes(node.get("fields")) if computed else ()
            if any(f.get("serialization_exclude") and f.get("validation_alias") in [*computed] for f in fields):
                return True
        return False

    def imports_names(self) -> bool:
        """Whether reading a value would import what it names, as `ImportString` does."""
        functions = (node["function"]["function"] for node in self._reachable if node["type"].startswith("function-"))
        return any((getattr(fn, "__module__", ""), getattr(fn, "__name__", "")) == _IMPORT_STRING for fn in functions)

    def sees_raw_json(self) -> bool:
        """Whether a user's code gets the parsed JSON before Pydantic does: a validator, or a model's `__init__`."""
        return any(
            node["type"] in ("function-before", "function-wrap") or node.get("custom_init") for node in self._reachable
        )

    def aliases(self) -> "Aliases":
        """How the aliases of all the fields in this type relate to their names."""
        clash, symmetric, expected = False, True, False
        for node in self._reachable:
            fields = _fields_by_name(node)
            for name, field in fields.items():
                alias = field.get("validation_alias", name)
                symmetric &= bool(field.get("serialization_exclude")) or alias == field.get("serialization_alias", name)
                clash |= any(key != name and key in fields for key in _first_keys(alias))
            if node["type"] == "model" and (node.get("custom_init") or node["schema"]["type"] == "function-before"):
                declared = node["cls"].__pydantic_fields__.values()
                expected |= any(field.validation_alias is not None for field in declared)
        return Aliases(clash, symmetric and (clash or expected))

    @functools.cached_property
    def _reachable(self) -> list[Node]:
        found, pending, followed = [], [self.node], set()
        while pending:
            node = pending.pop()
            found.append(node)
            pending += [child for key in _CHILDREN for child in _nodes(node.get(key))]
            for extra in (node.get("serialization", {}).get(key) for key in ("schema", "return_schema")):
                pending += _nodes(extra)
            reference = node.get("schema_ref")
            if reference is not None and reference not in followed:
                followed.add(reference)
                pending.append(self.definitions[reference])
        return found

    def _schema(self, change: Callable[[Node], Node]) -> Any:
        used = {node["schema_ref"] for node in self._reachable if "schema_ref" in node}
        definitions = [_rewrite(node, change) for reference, node in self.definitions.items() if reference in used]
        node = _rewrite(self.node, change)
        return {"type": "definitions", "schema": node, "definitions": definitions} if definitions else node


class Aliases(NamedTuple):
    """Fields are stored by name, unless that cannot work."""

    clash: bool  # An alias is also another field's name, so a reader cannot accept both.
    stored: bool  # They clash or a model's own code expects them, and they are the same for reading and writing.


def _fields_by_name(node: Node) -> dict[str, Node]:
    fields = node.get("fields", {}) if node["type"] in ("model-fields", "typed-dict", "dataclass-args") else {}
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _first_keys(alias: Any) -> list[Any]:
    """The keys that an alias looks up: it is a name, a path, or a list of paths."""
    if isinstance(alias, str):
        return [alias]
    return [choice[0] for choice in alias] if isinstance(alias[0], list) else alias[:1]


def _nodes(child: Any) -> Iterator[Node]:
    """The schemas under one key: one, a list, a list of (schema, label), or a dict by name or tag."""
    if isinstance(child, dict) and isinstance(child.get("type"), str):
        yield child
    elif isinstance(child, dict | list | tuple):
        for item in child.values() if isinstance(child, dict) else child:
            yield from _nodes(item)


def _rewrite(child: Any, change: Callable[[Node], Node], stop_at: tuple[str, ...] = ()) -> Any:
    """A copy with `change` applied to every schema. The original belongs to the user's class."""
    if isinstance(child, list | tuple):
        return type(child)(_rewrite(item, change, stop_at) for item in child)
    if not isinstance(child, dict):
        return child
    if not isinstance(child.get("type"), str):
        return {name: _rewrite(item, change, stop_at) for name, item in child.items()}
    if child["type"] in stop_at:
        return child
    return change(child | {key: _rewrite(child[key], change, stop_at) for key in _CHILDREN if key in child})


def _eager(node: Node) -> Node:
    return node | {"type": "list", "strict": False} if node["type"] == "generator" else node


def _binary(node: Node) -> Node:
    if node["type"] == "typed-dict" or (
        node["type"] == "dataclass" and not hasattr(node["cls"], "__pydantic_config__")
    ):
        return node | {"config": _binary_config(node.get("config", {}))}
    return node


def _binary_config(config: dict[str, Any]) -> Any:
    return config if config.keys() & _BASE64.keys() else config | _BASE64


def _split(schema: Any) -> tuple[Node, dict[str, Node]]:
    if schema["type"] != "definitions":
        return schema, {}
    return schema["schema"], {node["ref"]: node for node in schema["definitions"]}


def _resolve(node: Node, definitions: dict[str, Node]) -> Node:
    while node["type"] == "definition-ref":
        own = {"serialization": node["serialization"]} if "serialization" in node else {}
        node = definitions[node["schema_ref"]] | own
    return _without(node, "ref")


def _without(node: Node, *keys: str) -> Node:
    return {key: value for key, value in node.items() if key not in keys}


def _hook(node: Node, info: Info) -> Hook:
    function = node["function"]["function"]
    takes_info = node["function"]["type"] == "with-info"
    return Hook(
        node["type"].removeprefix("function-"), (lambda *args: function(*args, info)) if takes_info else function
    )


def adapter_for(annotation: Any, config: Any = None) -> TypeAdapter[Any]:
    """A built adapter, even for a class that defers its build. Raises Pydantic's error if there can be none."""
    adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=config)
    if not adapter.pydantic_complete:
        adapter.rebuild(raise_errors=True)
    return adapter


def blueprint_of(adapter: TypeAdapter[Any]) -> Blueprint:
    """The blueprint of a type that stands alone."""
    return Blueprint(*_split(adapter.core_schema), {})


class Container(NamedTuple):
    """A list or dict field, taken apart so that new items can be checked without the old ones."""

    kind: type
    items: Blueprint  # The container with no rule about the whole.
    min_length: int
    max_length: int | None
    rules: list[Hook]  # Its `after` validators, innermost first.
    opaque: bool  # Whether something else acts on the whole, so that only a full round trip shows that it is sound.


class ModelParts:
    """A state model, taken apart into its fields and its model validators."""

    def __init__(self, model: type[BaseModel]) -> None:
        self._model = model
        node, self._definitions = _split(model.__pydantic_core_schema__)
        outer, node = self._unwrap(node)
        self._config: dict[str, Any] = node.get("config", {})
        inner, node = self._unwrap(node["schema"])
        self._fields: dict[str, Node] = node["fields"]
        self.hooks = [_hook(wrapper, Info(None, self._config)) for wrapper in outer + inner]  # Outermost first.

    def _unwrap(self, node: Node) -> tuple[list[Node], Node]:
        wrappers = []
        while (node := _resolve(node, self._definitions))["type"] in _WRAPPERS:
            wrappers.append(node)
            node = node["schema"]
        return wrappers, node

    def field(self, name: str) -> Blueprint:
        """The field with its constraints, validators and serializers, and the model's config."""
        node = self._fields[name]["schema"]
        if node["type"] == "default":
            node = node["schema"] | ({"serialization": node["serialization"]} if "serialization" in node else {})
        node = _resolve(node, self._definitions)
        return self._for_field(name, node, self._definitions)

    def other_type(self, name: str, annotation: Any) -> Blueprint:
        """A type that writes to this field have, under the model's config."""
        # Pydantic takes no config for a model or a TypedDict, but does for a list of them.
        config = _without(dict(self._model.model_config), "title", "json_schema_extra")
        node, definitions = _split(adapter_for(list[annotation], config).core_schema)
        return self._for_field(name, node.get("items_schema", {"type": "any"}), definitions)

    def _for_field(self, name: str, node: Node, definitions: dict[str, Node]) -> Blueprint:
        informed = False

        def bind(node: Node) -> Node:
            nonlocal informed
            if node["type"].startswith("function-") and node["function"]["type"] == "with-info":
                informed = True
                node = node | {"function": node["function"] | {"function": _with_info(node, name)}}
            if node.get("serialization", {}).get("is_field_serializer"):
                node = node | {"serialization": self._with_self(node["serialization"], name)}
            return node

        node = _rewrite(node, bind, stop_at=_RECORDS)
        if node["type"] in _RECORDS:
            node = bind(node)
        return Blueprint(node, definitions, self._config, informed)

    def _with_self(self, serialization: Node, name: str) -> Node:
        """A channel is written alone, so a `@field_serializer` gets a `self` that holds only that channel."""

        def serialize(value: Any, *rest: Any) -> Any:
            return serialization["function"](assemble(self._model, {name: value}, {name}, None, None), value, *rest)

        return serialization | {"function": serialize, "is_field_serializer": False}

    def container(self, name: str, field: Blueprint) -> Container | None:
        """The field as a list or a dict, or `None` if it is neither."""
        rules, opaque, node = [], False, field.node
        while True:
            node = _resolve(node, field.definitions)
            if node["type"] == "json-or-python" and node["json_schema"]["type"] == "list" and _is_sequence(node):
                node = node["json_schema"]
            opaque |= "serialization" in node
            if node["type"] == "function-after":
                rules.append(_hook(node, Info(name, self._config)))
            elif node["type"] in _WRAPPERS:
                opaque = True
            elif node["type"] != "nullable":
                break
            node = node["schema"]
        items = _without(node, "min_length", "max_length", "serialization")
        if node["type"] == "typed-dict":
            opaque, items = True, items | {"fields": {key: _optional(f) for key, f in node["fields"].items()}}
        elif node["type"] not in ("list", "generator", "dict"):
            return None
        kind = dict if node["type"] in ("dict", "typed-dict") else list
        bounds = node.get("min_length", 0), node.get("max_length")
        return Container(kind, replace(field, node=items), *bounds, rules[::-1], opaque)


def _is_sequence(node: Node) -> bool:
    """Whether this is how Pydantic spells `Sequence[T]`, with no serializer but its own."""
    return getattr(node.get("serialization", {}).get("function"), "__module__", "").startswith("pydantic.")


def _optional(field: Node) -> Node:
    schema = field["schema"]
    return field | {"required": False, "schema": schema["schema"] if schema["type"] == "default" else schema}


def _with_info(node: Node, name: str) -> Callable[..., Any]:
    function = node["function"]["function"]

    @functools.wraps(function)
    def validate(*args: Any) -> Any:
        return function(*args[:-1], Info(name, args[-1].config, args[-1].mode))

    return validate
