import pytest

from ilmek.web import create_app
from tests.web.graphs import served
from tests.web.support import authenticate, serving


@pytest.fixture
def backend():
    """The app is on the public API, so most of its tests need one backend only."""
    return "sqlite"


@pytest.fixture
async def clients(checkpointer):
    async with serving(create_app(served, checkpointer, authenticate=authenticate)) as clients:
        yield clients


@pytest.fixture
def operator(clients):
    return clients["operator"]


@pytest.fixture
def starter(clients):
    return clients["starter"]


@pytest.fixture
def assignee(clients):
    return clients["assignee"]
