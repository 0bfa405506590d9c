"""The Python in the README and the docs runs. A page's blocks share one module and an empty directory."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.forking import run_python

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+://)([^)#]*)(?:#([^)]*))?\)")


def code_of(page):
    """The page's Python, with each line where it stands in the page."""
    text, lines = page.read_text(), []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(1)) - len(lines))
        lines += block[1].splitlines()
    return "\n".join(lines) + "\n"


RUNNER = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if (coroutine := eval(code, globals())) is not None:
    asyncio.run(coroutine)
"""


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page).strip()], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, request, monkeypatch):
    code = code_of(page)
    if "ILMEK_DATABASE_URL" in code:
        monkeypatch.setenv("ILMEK_DATABASE_URL", request.getfixturevalue("postgres_url"))
    done = run_python("-c", RUNNER, page, input=code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


# With nothing cached, mypy reads all of Pydantic AI and what that imports.
MYPY = pytest.param(["mypy", "--strict"], marks=[pytest.mark.long, pytest.mark.timeout(600)])


@pytest.mark.parametrize("checker", [MYPY, ["pyright", "--pythonpath", sys.executable]], ids=min)
def test_the_readme_passes_the_type_checkers(checker, tmp_path, monkeypatch):
    monkeypatch.setenv("MYPY_CACHE_DIR", str(ROOT / ".mypy_cache" / "readme"))
    code = code_of(ROOT / "README.md")
    assert "ctx.interrupt" in code
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-anthropic.*,fastmcp.*,mcp.*,openai.*]\nfollow_imports = skip\n")
    (tmp_path / "readme.py").write_text(code)
    done = subprocess.run([sys.executable, "-m", *checker, "readme.py"], cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in LINK.findall(prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
