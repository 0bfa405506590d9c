"""The console's pages."""

from fastapi import FastAPI


def add_console(app: FastAPI) -> None:
    """There are none yet."""
