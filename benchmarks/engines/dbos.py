"""DBOS, on the workloads that it has a feature for. It has no state, supersteps or in-memory store."""

import asyncio
from collections import Counter
from typing import Self

from dbos import DBOS

from benchmarks.workloads import APPROVALS_AT_ONCE, Stopwatch, at_once, check

effects: Counter[str] = Counter()
ordered: dict[int, asyncio.Event] = {}


@DBOS.step()
def add_one(n: int) -> int:
    return n + 1


@DBOS.workflow()
def in_a_row(size: int) -> int:  # sync, which spares it a hop to a thread for each step
    n = 0
    for _ in range(size):
        n = add_one(n)
    return n


@DBOS.step()
async def work(item: int) -> int:
    return item + 1


@DBOS.workflow()
async def spread(size: int) -> list[int]:  # concurrent steps, which cost it less than child workflows
    return await asyncio.gather(*(work(item) for item in range(size)))


@DBOS.step()
async def effect(name: str) -> int:
    effects[name] += 1
    return 1


@DBOS.workflow()
async def approve(number: int) -> int:
    n = await effect("order")
    ordered[number].set()
    if await DBOS.recv_async(timeout_seconds=60):
        n += await effect("charge")
    return n


class Engine:
    def __init__(self, url: str) -> None:
        self._url = url

    async def __aenter__(self) -> Self:
        # On SQLite it polls for messages, by default once a second, which would be all that approval measured.
        quick_polls = {"notification_listener_polling_interval_sec": 0.005}
        DBOS(config={"name": "bench", "system_database_url": self._url, "log_level": "ERROR", **quick_polls})
        DBOS.launch()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        DBOS.destroy()

    async def steps(self, size: int) -> float:
        with Stopwatch() as watch:
            result = await asyncio.to_thread(in_a_row, size)
        check(result, size)
        return watch.seconds

    async def fan_out(self, size: int) -> float:
        with Stopwatch() as watch:
            result = await spread(size)
        check(result, list(range(1, size + 1)))
        return watch.seconds

    async def approval(self, size: int) -> float:
        effects.clear()

        async def one(number: int) -> None:
            ordered[number] = asyncio.Event()
            handle = await DBOS.start_workflow_async(approve, number)
            await ordered[number].wait()
            await DBOS.send_async(handle.workflow_id, True)
            check(await handle.get_result(), 2)

        with Stopwatch() as watch:
            await at_once(APPROVALS_AT_ONCE, size, one)
        check(effects, {"order": size, "charge": size})
        return watch.seconds
