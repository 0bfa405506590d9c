import pytest

from tests.state.threads import Thread


@pytest.fixture
def thread(checkpointer):
    return Thread(checkpointer)
