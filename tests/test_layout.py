"""The source folders stay small, and the architecture page stays true to them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "architecture.md").read_text()
PATH = re.compile(r"`([\w/]+(?:/|\.py))`")
MODULES = [module for package in ("ilmek", "ilmek_sql") for module in (ROOT / package).rglob("*.py")]
FOLDERS = {module.parent for module in MODULES}


def test_no_source_folder_has_more_than_13_modules():
    counts = {folder: sum(each.name != "__init__.py" for each in folder.glob("*.py")) for folder in FOLDERS}
    assert len(counts) > 20
    assert {folder: count for folder, count in counts.items() if count > 13} == {}


def test_the_architecture_names_every_folder_and_only_paths_that_exist():
    """A path is from the root, from the runtime, or from the folder of an earlier path on its line."""
    found, missing = [], []
    for line in PAGE.splitlines():
        folders = [ROOT, ROOT / "ilmek" / "runtime"]
        for name in PATH.findall(line):
            if path := next((folder / name for folder in folders if (folder / name).exists()), None):
                found.append(path)
                folders.append(path if path.is_dir() else path.parent)
            else:
                missing.append(name)
    assert missing == []
    assert FOLDERS - set(found) == set()
    assert ROOT / "ilmek" / "runtime" / "node" / "operations" / "waits.py" in found
