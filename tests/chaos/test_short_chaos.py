"""A few seconds of `make chaos`."""

import re
import subprocess
import sys

import pytest

from tests.chaos.faults import KINDS
from tests.conftest import unavailable
from tests.support.postgres import HOW_TO_GET_IT, find_binaries
from tests.support.processes import ROOT

pytestmark = pytest.mark.long

SHORT = ["--threads=40", "--processes=3", "--lease=0.5", "--time-limit=80"]


def chaos(*options, **faults):
    counts = [f"--{kind}={faults.get(kind, 0)}" for kind in KINDS]
    command = [sys.executable, "-m", "tests.chaos", *SHORT, *counts, *options]
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=110)
    figures = {name: int(count) for count, name in re.findall(r"^ *(\d+) ([^:\n]+)", done.stdout, re.MULTILINE)}
    return done.returncode, figures, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("database", "faults"),
    [
        ("sqlite", {"kills": 3, "freezes": 3, "forks": 4, "locks": 1}),
        ("postgres", {"kills": 2, "freezes": 2, "forks": 2, "silences": 2, "locks": 1, "restarts": 1, "promotions": 2}),
    ],
)
def test_no_kind_of_fault_breaks_a_promise(database, faults):
    if database == "postgres" and find_binaries() is None:
        unavailable(f"PostgreSQL is missing: {HOW_TO_GET_IT}")
    code, figures, output = chaos(f"--database={database}", **faults)
    assert code == 0, output
    assert {kind: figures[kind] for kind in faults} == faults
    assert figures["inputs accepted"] == 40
    assert figures["steps recorded"] >= 400
    assert figures["events stored"] >= 400
    assert figures["takeovers"] > 0
    assert figures["trips stopped"] > 0
    assert figures["letters read"] > 0
    assert figures["steps set by hand"] > 0
    assert figures["runs under limits"] > 0


@pytest.mark.parametrize(("database", "faults"), [("sqlite", {}), ("postgres", {"silences": 2, "restarts": 1})])
def test_nor_does_it_with_keys(database, faults):
    if database == "postgres" and find_binaries() is None:
        unavailable(f"PostgreSQL is missing: {HOW_TO_GET_IT}")
    code, figures, output = chaos(f"--database={database}", "--encrypt", kills=2, freezes=1, forks=1, **faults)
    assert code == 0, output
    assert figures["entries encrypted"] >= 400


def test_the_check_fails_without_fencing():
    # Whether a freeze catches a step in flight is a matter of luck, so there are more seeds to fall back on.
    for seed in range(1, 11):
        # Threads that the missing fence breaks never finish, so do not wait for them.
        sizes = "--threads=60", "--time-limit=25"
        code, figures, output = chaos("--database=sqlite", "--no-fencing", f"--seed={seed}", *sizes, freezes=12)
        assert figures["steps recorded"] > 0, output
        if figures["recorded steps repeated"]:
            break
    assert code == 1, output
    assert figures["recorded steps repeated"] > 0
