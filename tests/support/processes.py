"""Real child processes that run an async function from a test module.

    async with child(crash_after_charge, url, path) as process:
        await process.expect("charged")     # a line that the function printed
        process.kill()

Arguments travel as JSON. Keep the function's module light, since the child imports it.
"""

import asyncio
import contextlib
import gc
import importlib
import json
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Child:
    def __init__(self, process):
        self._process = process
        self.pid = process.pid

    async def line(self, timeout=60):
        line = await asyncio.wait_for(self._process.stdout.readline(), timeout)
        assert line, f"the child ended with code {await self._process.wait()}"
        return line.decode().rstrip("\n")

    async def expect(self, text):
        line = await self.line()
        assert line == text, f"the child printed {line!r}, not {text!r}"

    def tell(self, text=""):
        """Send a line to a child that waits in `input()`."""
        self._process.stdin.write(f"{text}\n".encode())

    def signal(self, number):
        self._process.send_signal(number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    @property
    def returncode(self):
        return self._process.returncode

    async def wait(self, timeout=60):
        return await asyncio.wait_for(self._process.wait(), timeout)


@contextlib.asynccontextmanager
async def child(fn, *args):
    """Start `fn(*args)` in a new interpreter. It is killed, if it still runs, when the block ends."""
    command = ["-u", "-m", "tests.support.processes", fn.__module__, fn.__name__, json.dumps(args, default=str)]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, *command, cwd=ROOT, stdin=pipe, stdout=pipe)
    started = Child(process)
    try:
        yield started
    finally:
        started.kill()
        await process.communicate()


if __name__ == "__main__":
    module, name, arguments = sys.argv[1:]
    gc.disable()  # imports make no garbage, and are most of a child's life
    fn = getattr(importlib.import_module(module), name)
    gc.freeze()
    gc.enable()
    asyncio.run(fn(*json.loads(arguments)))
