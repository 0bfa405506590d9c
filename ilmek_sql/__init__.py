"""Threads in SQLite and PostgreSQL."""

from ilmek_sql.checkpointer import SQLCheckpointer
from ilmek_sql.schema import SchemaStatus
from ilmek_sql.submitting import submit
from ilmek_sql.transactions import transaction

__all__ = ["SQLCheckpointer", "SchemaStatus", "submit", "transaction"]
