import pytest

from ilmek_sql import SQLCheckpointer
from tests.sql.conftest import pooled_url, shared_pooler  # noqa: F401


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def url(request):
    """An emptied database that several processes can reach."""
    if request.param == "pgbouncer":
        return request.getfixturevalue("pooled_url")
    database = request.getfixturevalue(f"shared_{request.param}")
    database.empty()
    return database.url


@pytest.fixture
async def store(url):
    async with SQLCheckpointer(url) as checkpointer:
        yield checkpointer
