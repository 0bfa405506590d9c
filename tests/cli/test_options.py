import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ilmek.runtime import diagnosis
from tests.cli.conftest import APP, ROOT, SHOP, Command
from tests.test_exports import MODULES

FLOW = """
import asyncio
from pydantic import BaseModel
from ilmek import START, graph

class State(BaseModel):
    pass

print("importing")
asyncio.run(asyncio.sleep(0))
flow = graph("flow", State).node("only", lambda state: None).edge(START, "only").compile()
"""


def test_shared_options_work_in_any_position_and_beat_the_environment(sqlite_url, tmp_path):
    cli, url = Command(f"sqlite:///{tmp_path / 'other.db'}"), ("--url", sqlite_url)
    cli("db", *url, "upgrade")
    outputs = {
        cli(*args).stdout
        for args in (
            [*url, "--json", "db", "status"],
            ["db", *url, "--json", "status"],
            ["db", "status", *url, "--json"],
            ["--json", "--url", "sqlite:///overridden.db", "db", "status", f"--url={sqlite_url}"],
        )
    }
    status = '{"current": "0002", "latest": "0002", "is_newer": false, "oldest_code": null, "is_usable": true}\n'
    assert outputs == {status}
    assert cli(*APP, *url, "--json", "check").stdout == "[]\n"


@pytest.mark.parametrize(
    ("args", "code", "advice"),
    [
        (["threads"], 2, "set ILMEK_DATABASE_URL"),
        (["threads", "--url", ""], 1, "URL is empty"),
        (["threads", "--url", "threads.db"], 1, "needs sqlite:///"),
        (["threads", "--url", "sqlite:///threads.db", "--schema", "flows"], 1, "SQLite has no schemas"),
        (["threads", "--staus", "done"], 2, "--status"),
        (["treads"], 2, "No such command"),
        (["show"], 2, "THREAD"),
        (["check"], 2, "pass --app"),
    ],
)
def test_a_mistake_gets_one_line(bare_cli, args, code, advice):
    assert advice in bare_cli.error(*args, code=code)


def test_no_message_shows_a_password(bare_cli, postgres_url):
    scheme, _, place = postgres_url.partition("://")
    url = f"{scheme}://nobody:s3cret@{place.rpartition('@')[2]}"
    for args, code in [(["threads", "--url", url], 1), (["threads", "--url", url, "-v"], 1), (["threads", url], 2)]:
        assert "s3cret" not in bare_cli(*args, code=code).output
    assert "s3cret" not in bare_cli.error(url, code=2)


@pytest.mark.parametrize(
    ("reference", "advice"),
    [
        (SHOP, "takes module:attribute"),
        (":graphs", "takes module:attribute"),
        ("../shop:graphs", "takes module:attribute"),
        ("tests.cli.shoq:graphs", 'no module "tests.cli.shoq"'),
        (f"{SHOP}:aproval", "its graphs are approval, question"),
        (f"{SHOP}:unbuilt", ".compile()"),
        (f"{SHOP}:clients", "gives a Clients"),
        (f"{SHOP}:twice", 'two graphs named "approval"'),
        (f"{SHOP}:empty", "is empty"),
    ],
)
def test_a_wrong_app_is_explained(bare_cli, reference, advice):
    assert advice in bare_cli.error("draw", "--app", reference)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_dependency", "No module named 'absent_dependency'"),
        ("\n{}['KEY']", "broken_app.py, line 2"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_an_app_that_fails_as_it_is_imported_says_why(bare_cli, tmp_path, monkeypatch, source, cause):
    (tmp_path / "broken_app.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    assert cause in bare_cli.error("check", "--app", "broken_app:graphs")


def test_the_installed_script_imports_from_the_working_directory(tmp_path):
    (tmp_path / "flows").mkdir()
    (tmp_path / "flows" / "main.py").write_text(FLOW)
    command = [Path(sys.executable).with_name("ilmek"), "draw", "--app", "./flows/main.py:flow"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "importing\n")
    assert done.stdout.startswith("flowchart")
    assert "only" in done.stdout


def test_every_command_has_help_and_is_in_the_manual(bare_cli):
    listed = bare_cli(code=2).stderr.partition("Commands:\n")[2]
    names = [line.split()[0] for line in listed.splitlines()]
    assert len(names) >= 16
    assert "..." not in listed
    for name in names:
        assert "--json" in bare_cli(name, "-h").stdout
        assert f"`{name}" in (ROOT / "docs" / "cli.md").read_text()


def test_the_library_loads_neither_click_nor_rich():
    code = "import sys, ilmek, ilmek_sql; print(sorted({'click', 'rich'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_command_uses_only_the_public_api_and_the_modules_made_for_it():
    exports = {module.__name__: module.__all__ for module in (*MODULES, diagnosis)}
    exports["ilmek.web.local"] = ["OwnPagesOnly", "TokenSession"]  # made for `ilmek serve`
    used = set()
    for path in (ROOT / "ilmek_sql" / "cli").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and re.match(r"ilmek(?!_sql\.cli)", node.module):
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", f"{path.name} reads {node.attr}"
    assert used
    assert [(module, name) for module, name in used if name not in exports.get(module, ())] == []
