from ilmek.testing import CheckpointerSuite


class TestEveryBackend(CheckpointerSuite):
    pass
