"""Turns a driver's exception into ours: whether trying again may help, and what to do if not."""

import sqlite3

import asyncpg
from sqlalchemy import exc

from ilmek.errors import StorageError
from ilmek.storage.port import TransientStorageError
from ilmek_sql.connect.database import Database

_DISCONNECTS = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError, exc.TimeoutError)
_BAD_OPTIONS = (TypeError, ValueError, OverflowError)
DRIVER_ERRORS = (*_DISCONNECTS, asyncpg.PostgresError, sqlite3.Error, exc.SQLAlchemyError, *_BAD_OPTIONS)

# Prefixes of SQLSTATE: a deadlock or a serialization failure, no free connection, a lock timeout, a server starting.
_BUSY_STATES = ("40", "53300", "55P03", "57P03")
# A lost connection, a shutdown, and an idle timeout.
_INTERRUPTED_STATES = ("08", "57P", "25P03")
# One of our statements was cancelled, or its prepared form is gone or outdated.
_STATEMENT_STATES = ("57014", "26000", "0A000")
_READ_ONLY_STATE = "25006"
# The server's own trouble, whoever's statement met it: resources, an operator, the system, an internal error.
_SERVER_STATES = ("53", "57", "58", "XX")
_BUSY_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)

_ADVICE: dict[str | int | None, str] = {
    "28000": "check the user name and the server's access rules",
    "28P01": "check the user name and the password",
    "3D000": "create the database, or correct its name in the URL",
    "22P05": "the database's encoding is not UTF8; dump it, and restore it into one that is",
    "25006": "connect to the primary, as a user who may write",
    "42501": "grant this user the right, or run `ilmek db upgrade` as one who has it",
    "42P01": "run `ilmek db upgrade`",
    "42704": "check the options in the URL",
    "53100": "free some disk space",
    "55P03": "another session is holding a lock on ilmek's tables",
    sqlite3.SQLITE_BUSY: "another connection is holding a write transaction open",
    sqlite3.SQLITE_CANTOPEN: "check the path and its permissions",
    sqlite3.SQLITE_CORRUPT: "restore the file from a backup",
    sqlite3.SQLITE_FULL: "free some disk space",
    sqlite3.SQLITE_IOERR: "check the disk and its free space",
    sqlite3.SQLITE_NOTADB: "name a SQLite database, or a file that does not exist yet",
    sqlite3.SQLITE_READONLY: "the file and its directory must be writable",
}


def storage_error(error: BaseException, database: Database, *, first_use: bool = False) -> StorageError:
    """Raise the result `from None`: a driver's own exception may quote a row or a password."""
    cause = _driver_error(error)
    code = _code_of(cause)
    # Before a first success, a connection that fails is most likely a wrong address, and waiting would not help.
    transient = is_busy(error) or (not first_use and (is_disconnect(error) or code in _STATEMENT_STATES))
    transient = transient or (code == _READ_ONLY_STATE and database.was_writable)
    message = f"cannot {'open' if first_use else 'use'} {database}: {database.hide_passwords(_reason(cause))}"
    if advice := _ADVICE.get(code):
        message += f"; {advice}"
    elif isinstance(cause, asyncpg.TargetServerAttributeNotMatched):
        message += "; check that one of the URL's hosts is the primary"
    elif isinstance(cause, OSError):
        message += "; check that the server is running, and the URL's host, port and sslmode"
    elif first_use and isinstance(cause, _BAD_OPTIONS):
        message += "; check the options in the URL"
    return TransientStorageError(message) if transient else StorageError(message)


def is_busy(error: BaseException) -> bool:
    """Whether the call failed only because of other sessions: a lock, a conflict, no free connection."""
    code = _code_of(_driver_error(error))
    return code.startswith(_BUSY_STATES) if isinstance(code, str) else code in _BUSY_CODES


def is_read_only(error: BaseException) -> bool:
    """Whether PostgreSQL refused to write, as a primary does that has been demoted."""
    return _code_of(_driver_error(error)) == _READ_ONLY_STATE


def was_rolled_back(error: BaseException) -> bool:
    """Whether PostgreSQL itself refused a statement. After any other failure, the statement may have committed."""
    return isinstance(error, asyncpg.PostgresError) and getattr(error, "severity_en", None) == "ERROR"


def is_out_of_connections(error: BaseException) -> bool:
    return _code_of(_driver_error(error)) == "53300"


def is_about_the_data(error: BaseException) -> bool:
    """Whether a commit failed for what was written, as by a deferred constraint or trigger."""
    if isinstance(code := _code_of(_driver_error(error)), str):
        return not code.startswith((*_BUSY_STATES, *_INTERRUPTED_STATES, *_SERVER_STATES, _READ_ONLY_STATE))
    return code == sqlite3.SQLITE_CONSTRAINT


def is_disconnect(error: BaseException) -> bool:
    """Whether the connection was lost, so that a new one may do better."""
    cause = _driver_error(error)
    if isinstance(error, exc.DBAPIError) and error.connection_invalidated:
        return True
    if isinstance(code := _code_of(cause), str):
        return code.startswith(_INTERRUPTED_STATES)
    return isinstance(cause, _DISCONNECTS) and not isinstance(cause, ValueError)


def _driver_error(error: BaseException) -> BaseException:
    if isinstance(error, exc.StatementError) and error.orig is not None:
        return error.orig.__cause__ or error.orig
    return error


def _code_of(error: BaseException) -> str | int | None:
    if (extended := getattr(error, "sqlite_errorcode", None)) is not None:
        return int(extended) & 0xFF
    return getattr(error, "sqlstate", None)


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    # PostgreSQL quotes the row from the second line on, and sqlite3 quotes text that it cannot decode.
    return str(error).partition("\n")[0].partition(" with text ")[0].rstrip(".") or type(error).__name__
