from tests.replay.conftest import build

__all__ = ["build"]
