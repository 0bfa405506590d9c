"""PgBouncer in transaction mode, on a loopback port, in front of a test server."""

import shutil
import signal
from contextlib import contextmanager

from sqlalchemy import make_url

from tests.support.postgres import ServerProcess, free_port, server_directory


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pgbouncer(url, *, pool_size=3):
    """Gives the URL at which the database of `url` is reached through the pooler."""
    server, port, directory = make_url(url), free_port(), server_directory("ilmek-pgbouncer-")
    password = f" password={server.password}" if server.password else ""
    settings = [
        "[databases]",
        f"{server.database} = host={server.host} port={server.port or 5432} user={server.username}{password}",
        "[pgbouncer]",
        "listen_addr = 127.0.0.1",
        f"listen_port = {port}",
        "unix_socket_dir =",
        "auth_type = any",
        "pool_mode = transaction",
        "server_login_retry = 1",  # else it turns clients away for 15 seconds after a restart
        f"default_pool_size = {pool_size}",
        # Each transaction gets another server connection, which shows any reliance on a session.
        "server_round_robin = 1",
    ]
    (directory / "pgbouncer.ini").write_text("\n".join(settings))
    pooled = f"postgresql://{server.username}@127.0.0.1:{port}/{server.database}"
    try:
        process = ServerProcess([find_pgbouncer(), directory / "pgbouncer.ini"], directory, pooled)
        try:
            yield pooled
        finally:
            process.stop(signal.SIGKILL)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
