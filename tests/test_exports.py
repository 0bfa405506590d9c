"""The public surface is a promise. `exports.txt` may gain lines and parameters, and never loses any."""

import dataclasses
import inspect
import re
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

import ilmek
import ilmek.agents.openai
import ilmek.agents.pydantic_ai
import ilmek.events
import ilmek.storage
import ilmek.testing
import ilmek.web
import ilmek_sql
import ilmek_sql.procrastinate

MODULES = [ilmek, ilmek.events, ilmek.storage, ilmek.testing, ilmek_sql, ilmek_sql.procrastinate]
MODULES += [ilmek.agents.openai, ilmek.agents.pydantic_ai, ilmek.web]
PINNED = Path(__file__).with_name("exports.txt")


def parameters(fn):
    signature = inspect.signature(fn)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def fields(cls):
    if issubclass(cls, BaseModel):
        return list(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    return list(getattr(cls, "_fields", ())) or sorted(getattr(cls, "__optional_keys__", ()))


def members(cls):
    """What a class defines itself, or has from a base that is not exported."""
    exported = {id(value) for _, value in exports()}
    for base in cls.__mro__:
        if base is not cls and (id(base) in exported or not base.__module__.startswith("ilmek")):
            return
        for name, member in vars(base).items():
            is_code = inspect.isfunction(member) or isinstance(member, property)
            overrides = any(name in vars(other) for other in cls.__mro__[1:] if id(other) in exported)
            if is_code and not name.startswith(("_", "test_")) and not overrides:
                yield name, member


def exports():
    return [(f"{module.__name__}.{name}", getattr(module, name)) for module in MODULES for name in module.__all__]


def surface():
    made_by_ilmek = (ilmek.Context, ilmek.Run, ilmek.Graph)
    for name, value in exports():
        if inspect.isfunction(value):
            yield name + parameters(value)
        elif not inspect.isclass(value):
            yield f"{name} = {value!r}" if isinstance(value, str) else name
        elif issubclass(value, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            has_init = inspect.isfunction(vars(value).get("__init__")) and value not in made_by_ilmek
            yield name + (parameters(value.__init__) if has_init else "")
            yield from (f"{name}.{field}" for field in fields(value))
            for member, code in members(value):
                yield f"{name}.{member}" + (parameters(code) if inspect.isfunction(code) else "")


def test_the_exports_are_those_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize(("name", "value"), exports(), ids=[name for name, _ in exports()])
def test_every_public_name_has_a_docstring(name, value):
    if inspect.isclass(value):
        assert value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")  # as a dataclass makes one up
        assert [member for member, _ in members(value) if not inspect.getdoc(getattr(value, member))] == []
    elif inspect.isroutine(value) or inspect.ismodule(value):
        assert value.__doc__
    else:  # a constant's stands on the line after it
        sources = [inspect.getsource(module) for key, module in list(sys.modules.items()) if key.startswith("ilmek.")]
        definition = re.compile(rf'^{name.rpartition(".")[2]}\b.* = (\(\n[^)]*\)|.*)\n"""', re.MULTILINE)
        assert any(map(definition.search, sources))


def test_the_reference_lists_every_export():
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    names = [name for module in (ilmek, ilmek_sql, ilmek_sql.procrastinate) for name in module.__all__]
    assert [name for name in names if not re.search(rf"`(await )?(\w+\.)*{name}\b", reference)] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
