"""The example's database."""

import pytest

from tests.support.databases import query


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
def database_url(storage_url):
    """Migrated already. The service makes its own table."""
    yield storage_url
    query(storage_url, "DROP TABLE IF EXISTS payouts")


@pytest.fixture
def payouts(database_url):
    """Reads the service's own table."""
    return lambda: query(database_url, "SELECT order_id, cents FROM payouts")
