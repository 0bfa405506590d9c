"""HTTP servers on the loopback address, in this process or in one of their own."""

import asyncio
import os
import re
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn

from tests.support.forking import ROOT, Process
from tests.support.graphs import until


class _Server(uvicorn.Server):
    def capture_signals(self):
        return nullcontext()  # they are pytest's


@asynccontextmanager
async def serving(app, **settings):
    """Runs an app on the test's own loop. Gives its server, with `url`."""
    settings = {"log_config": None, "access_log": False, "ws": "none", "timeout_graceful_shutdown": 5, **settings}
    server = _Server(uvicorn.Config(app, **settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started or task.done())
            yield server
        finally:
            server.should_exit = True
            await task


class ServerProcess:
    """`python ARGUMENTS --port N`. A restart keeps the port, so that an open page goes on working."""

    def __init__(self, log, *arguments, ready, cwd=ROOT, **env):
        self.log, self._arguments, self._ready = log, arguments, ready
        self._options = {"cwd": cwd, "env": os.environ | env}
        self._process, self._port = None, "0"

    async def start(self, *options):
        with self.log.open("w") as log:
            self._process = Process(
                *self._arguments, "--port", self._port, *options, stdout=log, stderr=log, **self._options
            )

        def is_ready():
            assert self._process.returncode is None, self.log.read_text()
            return self._ready in self.log.read_text()

        await until(is_ready, 90)
        self.url, self._port = re.search(r"(http://127\.0\.0\.1:(\d+))", self.log.read_text()).groups()

    def kill(self):
        if self._process:
            with self._process:
                self._process.kill()
            self._process = None
