"""Builds new indexes on large PostgreSQL tables ahead of a migration, without stopping their writes.

`CREATE INDEX CONCURRENTLY` cannot run in the migration's transaction. So it runs first, and a revision creates each
index of an older table, and each new column in one, with `if_not_exists=True`.
"""

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn, CreateIndex, DropIndex

from ilmek_sql.queries.tables import Tables

# Bytes. A smaller table is indexed in well under a second, while a concurrent build waits for every older transaction.
LARGE_TABLE = 16 * 2**20

_SIZE = sa.text("SELECT pg_relation_size(to_regclass(:name))")
_IS_VALID = sa.text("SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass(:name)")


def to_build_first(connection: sa.Connection, schema: str | None) -> list[sa.Index]:
    """The indexes that large tables lack, and those that a build which was cut short left invalid."""
    names, wanted = connection.dialect.identifier_preparer, []
    prefix = f"{names.quote_identifier(schema)}." if schema else ""
    for table in Tables(schema).metadata.tables.values():  # not the shared tables, since `build` marks their indexes
        if (size := connection.scalar(_SIZE, {"name": prefix + table.name})) is None:
            continue
        for index in table.indexes:
            is_valid = connection.scalar(_IS_VALID, {"name": f"{prefix}{index.name}"})
            if is_valid is False or (is_valid is None and size >= LARGE_TABLE):
                wanted.append(index)
    return wanted


def build(connection: sa.Connection, indexes: list[sa.Index], lock_timeout: str) -> None:
    _add_columns(connection, indexes, lock_timeout)
    connection.execution_options(isolation_level="AUTOCOMMIT")
    for index in indexes:
        index.dialect_options["postgresql"]["concurrently"] = True
        connection.execute(DropIndex(index, if_exists=True))
        connection.execute(CreateIndex(index))


def _add_columns(connection: sa.Connection, indexes: list[sa.Index], lock_timeout: str) -> None:
    """Those that the indexes need and their tables lack. It takes an instant, since no row is rewritten."""
    inspector, dialect = sa.inspect(connection), connection.dialect
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{lock_timeout}'")
    for column in {column for index in indexes for column in index.columns}:
        table = column.table
        if all(column.name != each["name"] for each in inspector.get_columns(table.name, table.schema)):
            name, definition = (
                dialect.identifier_preparer.format_table(table),
                CreateColumn(column).compile(dialect=dialect),
            )
            connection.exec_driver_sql(f"ALTER TABLE {name} ADD COLUMN {definition}")
    connection.commit()
