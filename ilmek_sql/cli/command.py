"""What all commands share: options that work in any position, an event loop, signals, and one-line errors."""

import asyncio
import io
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout, suppress
from functools import cached_property, wraps
from typing import Any, NoReturn

import click

from ilmek import Checkpointer, IlmekError, ThreadInfo
from ilmek_sql import SQLCheckpointer
from ilmek_sql.cli.application import Application
from ilmek_sql.cli.failures import no_thread
from ilmek_sql.cli.output import Output

_URL_VARIABLE = "ILMEK_DATABASE_URL"
KEYS_VARIABLE = "ILMEK_KEYS"
_SHARED = "ilmek.options"


class Invocation:
    """One use of a command: its shared options and where it prints."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given
        self.output = Output(sys.stdout, sys.stderr, wants_json=given.get("json", False))
        self.verbose: bool = given.get("verbose", False)

    @cached_property
    def application(self) -> Application:
        if "app" not in self._given:
            raise click.UsageError("this command needs the application's graphs; pass --app module:attribute.")
        return Application(self._given["app"], self._given.get("deps"))

    def checkpointer(self, *, migrate: bool = False, **options: Any) -> SQLCheckpointer:
        if (url := self._given.get("url", os.environ.get(_URL_VARIABLE))) is None:
            raise click.UsageError(f"no database is named; pass --url sqlite:///threads.db, or set {_URL_VARIABLE}.")
        schema, keys = self._given.get("schema"), keys_in_environment()
        return SQLCheckpointer(url, schema=schema, migrate=migrate, keys=keys, **options)


def keys_in_environment() -> list[str] | None:
    """There is no option for them, since other users of a machine can read a command line."""
    return re.split(r"\s*,\s*|\s+", os.environ[KEYS_VARIABLE].strip()) if KEYS_VARIABLE in os.environ else None


async def existing_thread(checkpointer: Checkpointer, thread_id: str) -> ThreadInfo:
    if (info := await checkpointer.describe(thread_id)) is None:
        raise no_thread(thread_id)
    return info


def shared_options(*, database: bool, app: bool = False, deps: bool = False) -> list[click.Parameter]:
    """Groups and commands both take these, and the one typed last counts."""

    def remember(context: click.Context, option: click.Parameter, value: object) -> None:
        if context.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE:
            context.meta.setdefault(_SHARED, {})[option.name] = value

    def option(*names: str, **settings: Any) -> click.Option:
        return click.Option(names, expose_value=False, callback=remember, **settings)

    options: list[click.Parameter] = []
    if app:
        options.append(option("--app", metavar="MODULE:NAME", help="A graph, or a list or dict of graphs."))
    if deps:
        options.append(option("--deps", metavar="MODULE:NAME", help="The runs' deps, or a function that makes them."))
    if database:
        options.append(option("--url", metavar="URL", help=f"The database.  [default: ${_URL_VARIABLE}]"))
        options.append(option("--schema", metavar="NAME", help="The PostgreSQL schema of ilmek's tables."))
    options.append(option("--json", is_flag=True, help="Print JSON, for scripts."))
    options.append(option("--verbose", "-v", is_flag=True, help="Print tracebacks and debug logs."))
    return options


def command(
    *, database: bool = True, app: bool = False, deps: bool = False, log_level: int = logging.WARNING, **settings: Any
) -> Callable[[Callable[..., Awaitable[None]]], click.Command]:
    """Make a command of `async def work(invocation, **parameters)`."""

    def decorate(work: Callable[..., Awaitable[None]]) -> click.Command:
        @wraps(work)
        def callback(**parameters: Any) -> None:
            invocation = Invocation(click.get_current_context().meta.get(_SHARED, {}))
            with redirect_stdout(sys.stderr):  # what the application prints is no part of the result
                if app:
                    _ = invocation.application
                with invocation.output.logs(logging.DEBUG if invocation.verbose else log_level):
                    asyncio.run(_until_signalled(lambda: work(invocation, **parameters)))

        made: click.Command = click.command(**settings)(callback)
        made.params += shared_options(database=database, app=app, deps=deps)
        return made

    return decorate


class _Stopped(click.ClickException):
    def __init__(self, number: signal.Signals) -> None:
        super().__init__(f"stopped by {number.name}")
        self.code = 128 + number


async def _until_signalled(work: Callable[[], Awaitable[None]]) -> None:
    """A signal cancels the work, so that a run records its steps and releases its thread."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    received: list[signal.Signals] = []

    def stop(number: signal.Signals) -> None:
        received.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # on Windows, where asyncio.run cancels on Ctrl-C by itself
            loop.add_signal_handler(number, stop, number)
    try:
        await work()
    except asyncio.CancelledError:
        if received:
            raise _Stopped(received[0]) from None
        raise


class Program(click.Group):
    """The root command. It prints errors itself, because click would leave terminal escapes in them."""

    def main(self, *args: Any, **settings: Any) -> NoReturn:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        settings["standalone_mode"] = False
        try:
            sys.exit(super().main(*args, **settings) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except click.UsageError as error:
            hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
            _exit(f"{_without_passwords(error.format_message()).rstrip('.')}.{hint}".replace("?.", "?"), 2)
        except click.ClickException as error:
            _exit(error.message, error.code if isinstance(error, _Stopped) else 1)
        except click.Abort:
            _exit("stopped by SIGINT", 128 + signal.SIGINT)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.UsageError, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            is_expected = isinstance(error, IlmekError | click.ClickException)
            if not is_expected or ctx.meta.get(_SHARED, {}).get("verbose"):
                Output(sys.stderr, sys.stderr, wants_json=False).lines("".join(traceback.format_exception(error)))
            if isinstance(error, click.ClickException):
                raise
            raise click.ClickException(str(error) if is_expected else repr(error)) from error


def _without_passwords(message: str) -> str:
    """Click quotes an argument that it did not expect, and that may be a URL typed without --url."""
    return re.sub(r"://[^\s'\")]*(?:.*@[^\s'\")]*)?", "://...", message)


def _exit(message: str, code: int) -> NoReturn:
    Output(sys.stdout, sys.stderr, wants_json=False).remark(f"Error: {message}")
    sys.exit(code)
