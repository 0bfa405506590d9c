import pytest

from tests.support.graphs import Effects


@pytest.fixture
def on(checkpointer):
    """The options that name one thread."""
    return {"thread_id": "t", "checkpointer": checkpointer}


@pytest.fixture
def effects():
    return Effects()
