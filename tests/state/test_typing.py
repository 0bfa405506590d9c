import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ilmek

SOURCE = """\
import operator
from typing import Annotated

from pydantic import BaseModel

from ilmek import Append, Overwrite, Update


class State(BaseModel):
    name: str
    log: Annotated[list[str], Append] = []
    total: Annotated[int, operator.add] = 0


def right(state: State) -> Update[State]:
    Update(State)
    Update(State, log=Overwrite([]), total=Overwrite(0))
    return Update(State, log=["a"], total=1)


Update(State, lgo=["a"])  # wrong
Update(State, total="one")  # wrong
Update(State, log="a")  # wrong
Update(State, total=Overwrite("one"))  # wrong
"""
WRONG = {number for number, line in enumerate(SOURCE.splitlines(), 1) if line.endswith("# wrong")}
ROOT = str(Path(ilmek.__file__).parents[1])


@pytest.fixture
def check(tmp_path):
    (tmp_path / "example.py").write_text(SOURCE)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = True\nfollow_imports = silent\nmypy_path = {ROOT}\n")
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [ROOT]}))

    def run_checker(*arguments):
        command = [sys.executable, "-m", *arguments, "example.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout

    return run_checker


def test_mypy_checks_an_update(check):
    output = check("mypy")
    assert {int(line) for line in re.findall(r"example.py:(\d+): error", output)} == WRONG, output


def test_pyright_checks_an_update(check):
    found = json.loads(check("pyright", "--outputjson", "--pythonpath", sys.executable))["generalDiagnostics"]
    assert {item["range"]["start"]["line"] + 1 for item in found} == WRONG, found
