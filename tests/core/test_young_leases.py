"""Leases that share one timer each come of age once, in order, and never early."""

import asyncio

from ilmek.runtime.thread.leases.young import YoungLeases
from tests.support.graphs import until


async def test_each_that_is_left_is_called_once_after_its_own_wait():
    loop, called, added = asyncio.get_running_loop(), [], {}
    young = YoungLeases.of(loop, 0.02)
    callbacks = [lambda n=n: called.append((n, loop.time() - added[n])) for n in range(6)]
    for n, callback in enumerate(callbacks):
        added[n] = loop.time()
        young.add(loop, callback)
        if n % 3 == 0:  # the first of these is the one that the timer was set for
            young.remove(callback)
        await asyncio.sleep(0.008)
    await until(lambda: len(called) >= 4)
    assert [n for n, _ in called] == [1, 2, 4, 5] and min(waited for _, waited in called) > 0.018
