"""What the release stored finishes today, and what is stored today is never misread by the release."""

import signal

import pytest

from ilmek import get_thread, history, recover
from ilmek_sql import SQLCheckpointer
from tests.compatibility.graphs import GRAPHS, World
from tests.compatibility.release import Refused
from tests.compatibility.scenarios import ALL, RELEASED, TO_STOP
from tests.support.clock import lapse, movable_clock
from tests.support.databases import query
from tests.support.processes import child

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]  # the first test installs the release

MOST_MOVES = 8


async def status_of(checkpointer, thread_id):
    return (await checkpointer.describe(thread_id)).status


async def finish_today(deployment, checkpointer, scenario, thread_id):
    today = deployment.today(checkpointer)
    if scenario.unblock and await status_of(checkpointer, thread_id) != "done":
        await scenario.unblock(scenario.graph, **today.options(thread_id))
    for _ in range(MOST_MOVES):
        if await status_of(checkpointer, thread_id) != "done":
            await today.move(scenario.graph.name, thread_id)
    assert await status_of(checkpointer, thread_id) == "done"
    assert await today.log(scenario.graph.name, thread_id) == scenario.log
    assert await checkpointer.pending(thread_id=thread_id) == []
    deployment.assert_effects(thread_id, scenario.effects)


@pytest.mark.parametrize("scenario", RELEASED, ids=lambda scenario: scenario.name)
async def test_a_thread_of_the_release_opens_and_finishes_today(upgraded, checkpointer, scenario):
    thread_id = f"old {scenario.name}"
    await lapse(checkpointer, thread_id)
    on = {"thread_id": thread_id, "checkpointer": checkpointer}
    thread = await get_thread(scenario.graph, **on)
    assert (thread.status, thread.state.log) == (scenario.status, upgraded.old.log(scenario.graph.name, thread_id))
    assert thread.pending == await checkpointer.pending(thread_id=thread_id)
    await finish_today(upgraded, checkpointer, scenario, thread_id)
    assert (await history(scenario.graph, **on))[0].state.log == scenario.log


async def test_a_sleep_of_the_release_ends_at_its_time_and_no_sooner(upgraded):
    with movable_clock(upgraded.url) as clock:
        async with SQLCheckpointer(upgraded.url) as checkpointer:
            options = upgraded.today(checkpointer).options("old long sleep")
            clock.advance(1800)
            assert (await recover(GRAPHS["long sleep"], **options)).status == "sleeping"
            clock.advance(1800)
            assert [info.thread_id for info in await checkpointer.due("long sleep")] == ["old long sleep"]
            assert (await recover(GRAPHS["long sleep"], **options)).state.log == ["order", "ship"]
    upgraded.assert_effects("old long sleep", ["order", "ship"])


async def begin(url, effects, name, thread_id):
    async with SQLCheckpointer(url) as checkpointer:
        world = World(effects, is_beginning=True)
        await ALL[name].begin(ALL[name].graph, thread_id=thread_id, checkpointer=checkpointer, deps=world)


async def begin_today(deployment, checkpointer, scenario, thread_id):
    arguments = (deployment.url, deployment.effects, scenario.name, thread_id)
    if scenario.status == "stalled":
        async with child(begin, *arguments) as process:
            assert await process.wait() == -signal.SIGKILL
        await lapse(checkpointer, thread_id)
    else:
        await begin(*arguments)
    assert await status_of(checkpointer, thread_id) == scenario.status


def changes_something(deployment, thread_id, call, *arguments):
    """Whether a call in the old process did anything. One that it refuses must not have."""

    def everything():
        return deployment.rows(), deployment.world.effects_of(thread_id)

    before = everything()
    try:
        call(*arguments)
    except Refused as refusal:
        assert everything() == before, f"the release changed the thread, and then raised {refusal}"
    return everything() != before


def refuses_every_call(deployment, graph, thread_id):
    calls = [(deployment.old.call, name, graph, thread_id) for name in ("resume", "recover", "advance")]
    return not any(changes_something(deployment, thread_id, *call) for call in calls)


@pytest.mark.parametrize("by_worker", [False, True], ids=["calls", "worker"])
@pytest.mark.parametrize("scenario", ALL.values(), ids=ALL)
async def test_the_release_finishes_a_thread_of_today_or_leaves_it_untouched(
    upgraded, checkpointer, scenario, by_worker
):
    old, graph, thread_id = upgraded.old, scenario.graph.name, f"new {scenario.name} {by_worker}"
    await begin_today(upgraded, checkpointer, scenario, thread_id)
    assert old.listings() == await upgraded.today(checkpointer).listings()

    for _ in range(MOST_MOVES):
        if await status_of(checkpointer, thread_id) == "done":
            assert old.log(graph, thread_id) == scenario.log
            break
        if not changes_something(upgraded, thread_id, old.move, graph, thread_id, by_worker):
            assert refuses_every_call(upgraded, graph, thread_id)
            break
        assert (await checkpointer.describe(thread_id)).status != "error", "the release failed the thread"
    else:
        pytest.fail("the release keeps changing the thread, and does not finish it")
    await finish_today(upgraded, checkpointer, scenario, thread_id)


@pytest.mark.parametrize("name", TO_STOP)
async def test_the_release_leaves_a_stopped_thread_of_its_own_to_be_wound_down_today(upgraded, checkpointer, name):
    graph, thread_id = ALL[name].graph, f"stopped {name}"
    await lapse(checkpointer, thread_id)
    effects = upgraded.world.effects_of(thread_id)
    await checkpointer.stop(thread_id)
    assert refuses_every_call(upgraded, graph.name, thread_id)
    assert (await recover(graph, **upgraded.today(checkpointer).options(thread_id))).status == "cancelled"
    in_flight = effects[-1:] if name == "killed in a step" else []  # it is finished, under the key that it had
    assert upgraded.world.effects_of(thread_id) == effects + in_flight


@pytest.mark.parametrize("name", ["paused", "answered and queued", "killed between steps", "sleeping", "subgraph"])
async def test_the_release_refuses_a_kind_of_entry_that_it_does_not_know(upgraded, checkpointer, name):
    scenario, thread_id = ALL[name], f"unknown kind {name}"
    await begin_today(upgraded, checkpointer, scenario, thread_id)
    newest = (await checkpointer.read_state(thread_id)).entries[-1]
    uid = (await checkpointer.read_thread(thread_id)).thread.uid
    entry = f"uid = {uid} AND scope = {newest.scope} AND seq = {newest.seq}"

    query(upgraded.url, f"UPDATE ilmek_journal SET kind = 'of a later release' WHERE {entry}")
    assert thread_id in [listed for listed, *_ in upgraded.old.listings()["threads"]]
    with pytest.raises(Refused, match=thread_id):
        upgraded.old.log(scenario.graph.name, thread_id)
    assert refuses_every_call(upgraded, scenario.graph.name, thread_id)

    query(upgraded.url, f"UPDATE ilmek_journal SET kind = '{newest.kind}' WHERE {entry}")
    await finish_today(upgraded, checkpointer, scenario, thread_id)
