"""Threads in SQLite and PostgreSQL."""

from ilmek_sql.checkpointer import SQLCheckpointer
from ilmek_sql.schema import SchemaStatus

__all__ = ["SQLCheckpointer", "SchemaStatus"]
