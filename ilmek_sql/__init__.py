"""Threads in SQLite and PostgreSQL."""

from ilmek_sql.checkpointer import SQLCheckpointer
from ilmek_sql.rekeying import RekeyReport
from ilmek_sql.schema import SchemaStatus
from ilmek_sql.submitting import submit
from ilmek_sql.transactions import transaction

__all__ = ["RekeyReport", "SQLCheckpointer", "SchemaStatus", "submit", "transaction"]
