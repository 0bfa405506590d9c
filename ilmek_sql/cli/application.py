"""The application's graphs and deps, named as `module:attribute`."""

import importlib
import inspect
import os
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

from ilmek import Graph, GraphBuilder
from ilmek_sql.cli.failures import Failure, summary_of


class Application:
    """Made before the event loop starts, since a module may run a loop of its own as it is imported."""

    def __init__(self, app: str, deps: str | None) -> None:
        self._app = app
        self._deps = deps
        self.members = _members_of(find("--app", app))
        self.graphs = _graphs_in(self.members, app)
        self._deps_source = None if deps is None else find("--deps", deps)

    @property
    def has_deps(self) -> bool:
        return self._deps is not None

    def graph(self, name: str) -> Graph[Any]:
        if name not in self.graphs:
            raise Failure(f'--app {self._app} has no graph "{name}"; it has {self.graph_names()}')
        return self.graphs[name]

    def graph_names(self) -> str:
        return ", ".join(f'"{name}"' for name in self.graphs)

    @asynccontextmanager
    async def deps(self) -> AsyncIterator[Any]:
        """An object is used as it is. A function or class is called, and its result awaited or entered if it can be."""
        deps = self._deps_source
        async with AsyncExitStack() as stack:
            if inspect.isroutine(deps) or isinstance(deps, type | partial):
                try:
                    deps = await _opened(deps(), stack)
                except Exception as error:
                    raise Failure(f"calling --deps {self._deps} failed with {summary_of(error)}") from error
                if inspect.isgenerator(deps) or inspect.isasyncgen(deps):
                    raise Failure(
                        f"--deps {self._deps} yields; decorate it with @contextmanager or @asynccontextmanager"
                    )
            yield deps


async def _opened(made: Any, stack: AsyncExitStack) -> Any:
    if isinstance(made, AbstractAsyncContextManager):
        return await stack.enter_async_context(made)
    if isinstance(made, AbstractContextManager):
        return stack.enter_context(made)
    return await made if inspect.isawaitable(made) else made


def find(option: str, reference: str) -> Any:
    name, _, attribute = reference.partition(":")
    name = os.path.normpath(name).removesuffix(".py").replace(os.sep, ".")  # a file's path works too
    if not attribute or not all(name.split(".")):
        example = f"shop.workflows:{'graphs' if option == '--app' else option[2:].replace('-', '_')}"
        raise Failure(f'{option} takes module:attribute, such as {example}, not "{reference}"')
    module = _import(option, name)
    try:
        return attrgetter(attribute)(module)
    except AttributeError:
        graphs = [key for key, value in vars(module).items() if option == "--app" and isinstance(value, Graph)]
        hint = f"; its graphs are {', '.join(graphs)}" if graphs else ""
        raise Failure(f'{option}: module "{name}" has no attribute "{attribute}"{hint}') from None


def _import(option: str, name: str) -> ModuleType:
    if os.getcwd() not in sys.path[:1]:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # a module's sys.exit(0) must not look like success
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise Failure(f'{option}: there is no module "{name}" in {os.getcwd()} or on the Python path') from None
        raise Failure(f'{option}: importing "{name}" failed with {summary_of(error)}') from error


def _members_of(found: object) -> list[Any]:
    if isinstance(found, Mapping):
        return list(found.values())
    return list(found) if isinstance(found, list | tuple | set) else [found]


def _graphs_in(members: list[Any], reference: str) -> dict[str, Graph[Any]]:
    graphs: dict[str, Graph[Any]] = {}
    for member in members:
        if isinstance(getattr(member, "graph", None), Graph):  # a `Public`, whose class needs the extra "web"
            member = member.graph
        if isinstance(member, GraphBuilder):
            raise Failure(f"--app {reference} gives a graph that is still being built; end it with .compile()")
        if not isinstance(member, Graph):
            raise Failure(f"--app {reference} gives a {type(member).__name__}; name a Graph, or a list or dict of them")
        if graphs.setdefault(member.name, member) is not member:
            raise Failure(f'--app {reference} has two graphs named "{member.name}"; keep the newest version only')
    if not graphs:
        raise Failure(f"--app {reference} is empty; put the application's graphs in it")
    return graphs
