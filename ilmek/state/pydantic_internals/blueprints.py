"""Reading and rewriting the core schema of one type."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator

from ilmek.state.pydantic_internals.models import declared_fields
from ilmek.state.pydantic_internals.sdk_schemas import is_sdk_typed_dict, keeping_keys, trusting_generics

CoreSchema = dict[str, Any]

RECORDS = ("model", "dataclass", "typed-dict")
_CHILDREN = (
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "arguments_schema"),
    *("lax_schema", "strict_schema", "json_schema", "python_schema", "choices", "steps", "fields"),
    *("computed_fields", "return_schema", "extras_keys_schema", "var_args_schema", "var_kwargs_schema"),
)
_IMPORT_STRING = ("pydantic._internal._validators", "import_string")
# Pydantic's default, UTF-8, cannot hold binary data.
_BASE64 = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}
_PLAIN_CLASSES: dict[str, set[type]] = {"int": {int}, "str": {str}, "bool": {bool}, "none": {type(None)}}
_PLAIN_CLASSES |= {"list": {list}, "dict": {dict}, "any": {int, float, str, bool, type(None), list, dict}}
_NO_RULES = {"type", "metadata", "strict", "schema", "items_schema", "keys_schema", "values_schema"}


@dataclass(frozen=True)
class Blueprint:
    """One type's core schema, with the definitions that it refers to and the config that applies to it."""

    node: CoreSchema
    definitions: dict[str, CoreSchema]
    config: dict[str, Any]
    takes_info: bool = False  # Whether a validator in it takes `info`.

    def validator(self) -> SchemaValidator:
        """What validates Python values."""
        schema = self._schema(lambda node: trusting_generics(self._as_ours(node)))
        return SchemaValidator(schema, self.config, self._uses_prebuilt)  # type: ignore[arg-type]

    def json_pair(self) -> tuple[SchemaSerializer, SchemaValidator]:
        """What writes the stored JSON, and what reads it."""
        schema = self._schema(lambda node: self._as_ours(_bytes_as_base64(node)))
        arguments = schema, _base64_config(self.config), self._uses_prebuilt
        return SchemaSerializer(*arguments), SchemaValidator(*arguments)

    def has_iterables(self) -> bool:
        """Whether a validated value may hold a one-shot iterator.

        `validator` makes lists of them, except in a nested model, for which Pydantic uses the class's own validator.
        """
        return any(node.get("type") == "generator" for node in self._reachable)

    def drops_keys(self) -> bool:
        """Whether it has a TypedDict, which may ignore the keys that it does not declare."""
        return any(node["type"] == "typed-dict" for node in self._reachable)

    def classes(self) -> list[type]:
        """The models, dataclasses and TypedDicts in it."""
        found = (node.get("cls") for node in self._reachable if node["type"] in RECORDS)
        return list(dict.fromkeys(cls for cls in found if cls is not None))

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

    def unchecked(self) -> "Unchecked":
        """The plain classes that this type takes as they are, since it has no constraint, validator or serializer."""
        has_text_rules = any(name.startswith("str_") for name in self.config)
        if has_text_rules or any(node.keys() - _NO_RULES for node in self._reachable):
            return Unchecked()
        outer, node = _plain_classes(self.node)
        if node["type"] not in ("list", "dict", "any"):
            return Unchecked(outer)
        inner, item = _plain_classes(node.get("items_schema") or node.get("values_schema") or {"type": "any"})
        if node.get("keys_schema", {"type": "any"})["type"] not in ("str", "any"):
            return Unchecked()
        return Unchecked(outer, inner if item["type"] == "any" else inner - {list, dict})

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
                declared = declared_fields(node["cls"]).values()
                expected |= any(field.validation_alias is not None for field in declared)
        return Aliases(clash, symmetric and (clash or expected))

    @functools.cached_property
    def _uses_prebuilt(self) -> bool:
        """Whether a nested model keeps its class's own validator and serializer, which our rewriting does not reach.

        It must reach an SDK's TypedDict. It must not reach bytes in a model's TypedDict or dataclass, which the first
        release stored by the model's config.
        """
        parts = [node for node in self._reachable if node["type"] in ("typed-dict", "dataclass")]
        if not any(map(is_sdk_typed_dict, parts)):
            return True
        inside = Blueprint({"type": "union", "choices": parts}, self.definitions, {})._reachable
        return any(node["type"] == "bytes" for node in inside)

    @functools.cached_property
    def _reachable(self) -> list[CoreSchema]:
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

    def _as_ours(self, node: CoreSchema) -> CoreSchema:
        if node["type"] == "generator":  # An `Iterable` is a list.
            return node | {"type": "list", "strict": False}
        return keeping_keys(node, self._models)

    @functools.cached_property
    def _models(self) -> tuple[type, ...]:
        return tuple(node["cls"] for node in self._reachable if node["type"] == "model")

    def _schema(self, change: Callable[[CoreSchema], CoreSchema]) -> Any:
        used = {node["schema_ref"] for node in self._reachable if "schema_ref" in node}
        definitions = [rewrite(node, change) for reference, node in self.definitions.items() if reference in used]
        node = rewrite(self.node, change)
        return {"type": "definitions", "schema": node, "definitions": definitions} if definitions else node


class Aliases(NamedTuple):
    """Fields are stored by name, unless that cannot work."""

    clash: bool  # An alias is also another field's name, so a reader cannot accept both.
    stored: bool  # Aliases are stored: names would clash or surprise the model's code, and each alias reads back.


class Unchecked(NamedTuple):
    outer: frozenset[type] = frozenset()  # of the value itself
    inner: frozenset[type] = frozenset()  # of everything in it


def _plain_classes(node: CoreSchema) -> tuple[frozenset[type], CoreSchema]:
    """Those that the node takes, and the node without its `| None`."""
    if node["type"] == "nullable":
        classes, node = _plain_classes(node["schema"])
        return classes | {type(None)}, node
    return frozenset(_PLAIN_CLASSES.get(node["type"], ())), node


def _fields_by_name(node: CoreSchema) -> dict[str, CoreSchema]:
    fields = node.get("fields", {}) if node["type"] in ("model-fields", "typed-dict", "dataclass-args") else {}
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _first_keys(alias: Any) -> list[Any]:
    """The keys that an alias looks up: it is a name, a path, or a list of paths."""
    if isinstance(alias, str):
        return [alias]
    return [choice[0] for choice in alias] if isinstance(alias[0], list) else alias[:1]


def _nodes(child: Any) -> Iterator[CoreSchema]:
    """The schemas under one key: one, a list, a list of (schema, label), or a dict by name or tag."""
    if isinstance(child, dict) and isinstance(child.get("type"), str):
        yield child
    elif isinstance(child, dict | list | tuple):
        for item in child.values() if isinstance(child, dict) else child:
            yield from _nodes(item)


def rewrite(child: Any, change: Callable[[CoreSchema], CoreSchema], stop_at: tuple[str, ...] = ()) -> Any:
    """A copy with `change` applied to every schema. The original belongs to the user's class."""
    if isinstance(child, list | tuple):
        return type(child)(rewrite(item, change, stop_at) for item in child)
    if not isinstance(child, dict):
        return child
    if not isinstance(child.get("type"), str):
        return {name: rewrite(item, change, stop_at) for name, item in child.items()}
    if child["type"] in stop_at:
        return child
    return change(child | {key: rewrite(child[key], change, stop_at) for key in _CHILDREN if key in child})


def _bytes_as_base64(node: CoreSchema) -> CoreSchema:
    if node["type"] == "typed-dict" or (
        node["type"] == "dataclass" and not hasattr(node["cls"], "__pydantic_config__")
    ):
        return node | {"config": _base64_config(node.get("config", {}))}
    return node


def _base64_config(config: dict[str, Any]) -> Any:
    return config if config.keys() & _BASE64.keys() else config | _BASE64


def split_definitions(schema: Any) -> tuple[CoreSchema, dict[str, CoreSchema]]:
    if schema["type"] != "definitions":
        return schema, {}
    return schema["schema"], {node["ref"]: node for node in schema["definitions"]}


def adapter_for(annotation: Any, config: Any = None) -> TypeAdapter[Any]:
    """A built adapter, even for a class that defers its build. Raises Pydantic's error if there can be none."""
    adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=config)
    if not adapter.pydantic_complete:
        adapter.rebuild(raise_errors=True)
    return adapter


def blueprint_of(adapter: TypeAdapter[Any]) -> Blueprint:
    return Blueprint(*split_definitions(adapter.core_schema), {})
