"""Failures as one line each."""

import traceback

import click

from ilmek import IlmekError

NO_SUCH_GRAPH = "--app has no such graph; if it is another application's, name yours with --graph"


class Failure(click.ClickException):
    """The command could not do its job. It exits with 1, where a mistake in the command line exits with 2."""


def no_thread(thread_id: str) -> Failure:
    return Failure(f'there is no thread "{thread_id}"; `ilmek threads` lists those in this database')


def held_by_a_run(thread_id: str) -> Failure:
    return Failure(
        f'a live run holds thread "{thread_id}"; let it finish, or end it with `ilmek stop` or `ilmek cancel`'
    )


def summary_of(error: BaseException) -> str:
    """Our own errors explain themselves. Any other needs its class, and the place where it was raised."""
    if isinstance(error, IlmekError):
        return str(error)
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    if frames and not frames[-1].filename.startswith("<"):
        summary += f" ({frames[-1].filename}, line {frames[-1].lineno})"
    return summary
