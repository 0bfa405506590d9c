import contextlib

import pytest
from procrastinate import App, PsycopgConnector
from procrastinate.schema import SchemaManager

from ilmek_sql.procrastinate import Fleet
from tests.operating.support import in_background, serving
from tests.support.databases import query

PROCRASTINATE_TABLES = ("procrastinate_periodic_defers", "procrastinate_jobs", "procrastinate_workers")


@pytest.fixture(params=["memory", "sqlite", "postgres", "fleet"])
def engine(request):
    """A `Worker` on each backend, and a `Fleet` on PostgreSQL."""
    return request.param


@pytest.fixture
def backend(engine):
    return "postgres" if engine == "fleet" else engine


@pytest.fixture(scope="session")
def jobs_url(postgres_server):
    url = postgres_server.create_database()
    query(url, SchemaManager.get_schema())
    yield url
    postgres_server.drop_database(url)


@pytest.fixture
def working(engine, request):
    """`async with working(graphs, checkpointer, concurrency=, **options)` runs one worker of the test's kind."""
    if engine != "fleet":
        return lambda *arguments, sweep=None, **options: serving(*arguments, **options)
    url = request.getfixturevalue("jobs_url")
    query(url, "".join(f"DELETE FROM {table};" for table in PROCRASTINATE_TABLES))

    @contextlib.asynccontextmanager
    async def fleet(graphs, checkpointer, concurrency=10, sweep=1, poll=None, **options):
        async with App(connector=PsycopgConnector(conninfo=url, min_size=1, max_size=4)).open_async() as app:
            Fleet(app, graphs, checkpointer, sweep=sweep, **options)
            await app.tasks["ilmek.sweep"].defer_async(timestamp=0)
            work = app.run_worker_async(
                concurrency=concurrency,
                install_signal_handlers=False,
                fetch_job_polling_interval=0.02,
                shutdown_graceful_timeout=0.01,
            )
            async with in_background(work) as task:
                yield task

    return fleet
