"""The suite for backends, on ours."""

import pytest

from ilmek.testing import CheckpointerSuite
from ilmek_sql import SQLCheckpointer


class TestEveryBackend(CheckpointerSuite):
    pass


class TestThroughPgBouncer(CheckpointerSuite):
    @pytest.fixture
    async def checkpointer(self, pooled_url):
        async with SQLCheckpointer(pooled_url) as checkpointer:
            yield checkpointer
