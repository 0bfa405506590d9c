import pytest

from ilmek_sql import SQLCheckpointer


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
async def having(storage_url):
    """`having(NEW, OLD)` is a new checkpointer with these keys, on the test's database."""
    made = []

    def make(*keys, **options):
        made.append(SQLCheckpointer(storage_url, keys=keys or None, **options))
        return made[-1]

    yield make
    for each in made:
        await each.aclose()
