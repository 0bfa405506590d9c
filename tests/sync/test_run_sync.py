"""`run_sync`, across threads, signals, forks and the interpreter's end."""

import asyncio
import contextvars
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ilmek import ArgumentError, InMemoryCheckpointer, resume, run, run_sync
from ilmek.storage.checkpointer import local_of
from ilmek_sql import SQLCheckpointer
from tests.support.databases import query
from tests.support.graphs import one_node
from tests.support.processes import ROOT, child


async def ask(state, ctx):
    return {"log": [await ctx.step("draft", str, "draft"), await ctx.interrupt()]}


ASK = one_node(ask)


def approve(checkpointer, thread_id):
    on = {"thread_id": thread_id, "checkpointer": checkpointer}
    assert run_sync(run(ASK, **on)).status == "interrupted"
    assert run_sync(resume(ASK, thread_id, **on)).state.log == ["draft", thread_id]


async def running_loop():
    return asyncio.get_running_loop()


def test_threads_share_one_loop_and_its_connections(database_url):
    def job(number):
        approve(checkpointer, f"t{number}")
        return run_sync(running_loop())

    checkpointer = SQLCheckpointer(database_url)
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(job, range(48)))) == 1
    if database_url.startswith("postgres"):
        assert (
            query(database_url, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")[0][0] <= 8
        )
    run_sync(checkpointer.aclose())


@pytest.mark.parametrize("error", [ValueError, SystemExit, KeyboardInterrupt, asyncio.CancelledError, TimeoutError])
def test_an_exception_reaches_the_caller_and_the_loop_goes_on(error):
    async def fail():
        raise error

    async def in_a_task():
        await asyncio.create_task(fail())

    loop = run_sync(running_loop())
    for call in (fail, in_a_task):
        with pytest.raises(error):
            run_sync(call())
    assert run_sync(running_loop()) is loop


def test_a_sync_step_may_call_it_and_sees_the_callers_context():
    tenant = contextvars.ContextVar("tenant")
    inner = one_node(lambda state: {"log": [tenant.get()]})

    async def outer(state, ctx):
        return {"log": await ctx.step("inner", lambda: list(run_sync(run(inner)).state.log))}

    tenant.set("acme")
    assert run_sync(run(one_node(outer))).state.log == ["acme"]


@pytest.mark.filterwarnings("error")
def test_async_code_and_what_is_no_call_are_refused():
    async def blocks(state):
        run_sync(run(ASK))

    with pytest.raises(ArgumentError, match="await the call"):
        run_sync(run(one_node(blocks)))
    with pytest.raises(ArgumentError, match="not a function"):
        run_sync(run)


def interrupted():
    async def hang(state):
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.Event().wait()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    checkpointer = InMemoryCheckpointer()
    with pytest.raises(KeyboardInterrupt):
        run_sync(run(one_node(hang), thread_id="t", checkpointer=checkpointer))
    print(run_sync(checkpointer.describe("t")).status)


async def test_ctrl_c_cancels_the_call_and_waits_for_its_release():
    async with child(interrupted) as process:
        await process.expect("aborted")


def fork_beside_calls(url):
    checkpointer, done = SQLCheckpointer(url), threading.Event()

    async def hold_a_lock():
        """As the loop does for a moment in every call."""
        while not done.is_set():
            with local_of(checkpointer).states._lock:
                time.sleep(0.002)
            await asyncio.sleep(0)

    def keep_busy():
        count = 0
        while not done.is_set():
            approve(checkpointer, f"parent {(count := count + 1)}")
        return count

    approve(checkpointer, "first")
    with ThreadPoolExecutor(2) as pool:
        busy, _ = pool.submit(keep_busy), pool.submit(run_sync, hold_a_lock())
        codes = []
        for number in range(8):
            if (pid := os.fork()) == 0:
                signal.alarm(30)
                try:
                    approve(checkpointer, f"child {number}")
                    os._exit(0)
                finally:
                    os._exit(1)
            codes.append(os.waitpid(pid, 0)[1])
        done.set()
    print(codes, len(run_sync(checkpointer.threads(status="done", limit=10**6))) - busy.result())


async def test_a_fork_beside_calls_in_other_threads_harms_neither_side(database_url):
    async with child(fork_beside_calls, database_url) as process:
        await process.expect(f"{[0] * 8} 9")


def test_the_interpreter_ends_quietly_with_the_checkpointer_open(database_url):
    code = f"""
import threading
from ilmek import run_sync
from ilmek_sql import SQLCheckpointer
assert threading.active_count() == 1
checkpointer = SQLCheckpointer({database_url!r})
print(run_sync(checkpointer.pending()))
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=ROOT, capture_output=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"[]\n", b"")
