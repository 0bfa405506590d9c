"""`ilmek serve`, as a process."""

import asyncio
import contextlib
import hmac
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from ilmek import InMemoryCheckpointer
from ilmek.web import create_app
from ilmek.web.local import TokenSession
from tests.support.databases import query
from tests.support.forking import ROOT, run_python
from tests.support.processes import talking_to
from tests.web.graphs import served
from tests.web.support import Client, ilmek_serve, migrated, problem, serving

TOKEN = "correct-horse-battery"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


async def test_the_printed_token_is_the_only_way_in_and_is_never_logged(sqlite_url, tmp_path):
    with (tmp_path / "log").open("w") as log:
        async with ilmek_serve(sqlite_url, "--verbose", "--by", "on-call", stderr=log) as (process, said):
            token = said["token"]
            assert len(token) > 40 and said["url"].startswith("http://127.0.0.1:")
            async with Client(said["url"]) as client:
                for wrong in ("", "Bearer", "Bearer ş", f"Bearer {token[:-1]}", f"Bearer {token}x", f"Basic {token}"):
                    problem(await client.get("/api/me", headers={"Authorization": wrong.encode()}), 401, "token")
                problem(await client.get(f"/api/me?token={token}"), 401, "token")
                problem(await client.post("/api/session", json={"token": token[1:]}), 401, "token")
                refused = await client.post("/api/session", json={"token": [token]})
                assert token not in str(problem(refused, 422, "invalid"))
                me = (await client.get("/api/me", headers={"Authorization": f"bearer {token}"})).json()
                assert me == {"id": "on-call", "groups": [], "operator": True, "session": False}

                cookie = (await client.post("/api/session", json={"token": token})).headers["set-cookie"]
                assert "HttpOnly" in cookie and "SameSite=strict" in cookie and token not in cookie
                assert (await client.read("/api/me"))["session"]
                await client.start("claim", amount=1, then="fail")
                await client.reach("error")
                await client.delete("/api/session")
                problem(await client.get("/api/me"), 401, "token")
            process.signal(signal.SIGINT)
            assert (await process.wait(), await process.rest()) == (0, "")
    logged = (tmp_path / "log").read_text()
    assert "could not finish" in logged and token[1:-1] not in logged


async def test_tokens_and_cookies_are_compared_in_constant_time(monkeypatch):
    """Time cannot be asserted on, so this shows that `compare_digest` alone decides, on values of one length."""
    session, compared = TokenSession(TOKEN, "operator"), []
    app = create_app(served, InMemoryCheckpointer(), authenticate=session.authenticate, worker=False)
    session.add_routes(app)
    async with serving(app) as clients:
        client = clients["nobody"]
        for verdict, token, status in [(True, "x", 200), (False, TOKEN, 401)]:
            monkeypatch.setattr(hmac, "compare_digest", lambda a, b, v=verdict: compared.append((len(a), len(b))) or v)
            assert (await client.post("/api/session", json={"token": token})).is_success == verdict
            assert (await client.get("/api/me", headers={"Authorization": f"Bearer {token}"})).status_code == status
            assert (await client.get("/api/me")).status_code == status
    assert compared == [(32, 32)] * 6


@pytest.mark.long
async def test_neither_another_origin_nor_another_host_can_act(sqlite_url):
    async with (
        ilmek_serve(sqlite_url, "--allow-host", "Flows.Example", token=TOKEN) as (_, said),
        Client(said["url"]) as client,
    ):
        assert said["token"] is None
        await client.post("/api/session", json={"token": TOKEN})
        await client.start("claim", amount=1)
        await client.reach("interrupted")
        port, cancel = client.base_url.port, "/api/threads/t/cancel"
        foreign = [
            *({"Origin": each} for each in ("https://elsewhere.example", "null", f"http://127.0.0.1:{port + 1}")),
            *({"Sec-Fetch-Site": each} for each in ("cross-site", "same-site")),
            *({"Host": each} for each in ("elsewhere.example", "127.0.0.1.elsewhere.example", "localhost@a.example")),
            {"Host": f"rebound.example:{port}", "Origin": f"http://rebound.example:{port}"},
        ]
        for headers in foreign:
            problem(await client.post(cancel, data={"a": "form"}, headers=headers), 403, "forbidden")
            problem(await client.post(cancel, json={}, headers=headers | BEARER), 403, "forbidden")
            problem(await client.post("/api/session", json={"token": TOKEN}, headers=headers), 403, "forbidden")
            problem(await client.get("/api/threads", headers=headers), 403, "forbidden")
        assert (await client.read("/api/threads/t"))["status"] == "interrupted"
        assert (await client.get("/", headers={"Sec-Fetch-Site": "cross-site"})).status_code != 403
        for host in (f"localhost:{port}", f"[::1]:{port}", "flows.example"):
            await client.submit(cancel, headers={"Host": host, "Origin": f"http://{host}"} | BEARER)


@pytest.mark.long
async def test_auth_replaces_the_token(sqlite_url):
    async with (
        ilmek_serve(sqlite_url, "--auth", "tests.web.support:authenticate", token=TOKEN) as (_, said),
        Client(said["url"], "starter") as starter,
        Client(said["url"], headers=BEARER) as holder,
    ):
        problem(await holder.get("/api/me"), 401, "unauthenticated")
        problem(await holder.post("/api/session", json={"token": TOKEN}), 404, "unknown")
        problem(await starter.get("/api/me", headers={"Host": "elsewhere.example"}), 403, "forbidden")
        await starter.start("claim", amount=1, then="x")
        assert (await starter.reach("done"))["state"] == {"outcome": "x"}


@pytest.mark.long
async def test_a_wrong_option_is_one_line(sqlite_url):
    serve = ["-m", "ilmek_sql.cli", "serve", "--app", "tests.web.graphs:served", "--url", await migrated(sqlite_url)]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            (["--port", taken.getsockname()[1]], "pass another --port"),
            (["--auth", "tests.web.support"], "--auth takes module:attribute"),
            (["--auth", "tests.web.support:ACTORS"], "must be a function"),
        ]:
            done = await asyncio.to_thread(run_python, *serve, *options)
            assert (done.returncode, done.stderr.count("\n")) == (1, 1) and words in done.stderr, done.stderr


@pytest.mark.long
async def test_500_streams_share_a_few_connections_and_end_at_a_signal(postgres_url, tmp_path):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
    connections = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database()"
    async with contextlib.AsyncExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        process, said = await stack.enter_async_context(ilmek_serve(postgres_url, token=TOKEN, stderr=log))
        client = await stack.enter_async_context(Client(said["url"], headers=BEARER))
        ids = [f"t{number}" for number in range(50)]
        for thread_id in ids:
            await client.start("talk", thread_id, prompt="listen")
        cursors = {thread_id: (await client.reach("sleeping", thread_id))["cursor"] for thread_id in ids}

        async def open_stream(thread_id):
            reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
            stack.callback(writer.close)
            path = f"/api/threads/{thread_id}/events?after={cursors[thread_id]}"
            writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode())
            assert b" 200 " in await reader.readline()
            return reader

        streams = await asyncio.gather(*map(open_stream, ids * 10))
        for thread_id in ids:
            await client.submit(f"/api/threads/{thread_id}/signals/word", {"value": 1})
        for stream in streams:
            await stream.readuntil(b'"status":"done"')
        [(count,)] = query(postgres_url, connections)
        assert count <= 8

        process.signal(signal.SIGTERM)
        # uvicorn would cut them off after its timeout, with no last chunk and with an error in the log.
        assert {(await stream.read())[-5:] for stream in streams} == {b"0\r\n\r\n"}
        assert await process.wait() == 0
    assert (tmp_path / "log").read_text() == ""


APPLICATION = """
import ilmek, pydantic
assert "site" in ilmek.__file__.split("/"), ilmek.__file__

class State(pydantic.BaseModel):
    n: int = 0

g = ilmek.graph("g", State).node("a", lambda state: {"n": state.n + 1}).edge(ilmek.START, "a").compile()
"""


@pytest.mark.long
async def test_it_serves_from_a_wheel_outside_the_checkout(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    (tmp_path / "shop.py").write_text(APPLICATION)
    # With -S the libraries are found, and the editable install that lies among them is not.
    paths = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    env = {"PYTHONPATH": paths, "ILMEK_DATABASE_URL": "sqlite:///threads.db", "PATH": ""}
    command = [sys.executable, "-S", "-m", "ilmek_sql.cli"]
    subprocess.run([*command, "db", "upgrade"], cwd=tmp_path, env=env, check=True)
    arguments = [*command, "serve", "--app", "shop:g", "--port", "0"]
    started = subprocess.Popen(arguments, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
    async with talking_to(started) as process:
        url, _, token = (await process.line()).removeprefix("Serving at ").partition("#token=")
        async with Client(url, headers={"Authorization": f"Bearer {token}"}) as client:
            await client.start("g", n=1)
            assert (await client.reach("done"))["state"] == {"n": 2}
            assert (await client.get("/")).headers["content-type"].startswith("text/html")
            static = Path(ROOT, "ilmek/web/console/static")
            for file in filter(Path.is_file, static.rglob("*")):
                assert (await client.get(f"/console/{file.relative_to(static)}")).content == file.read_bytes()
