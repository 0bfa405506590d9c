import itertools
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, create_model

from ilmek import Append, IncompatibleThreadError


class Old(BaseModel):
    name: str = "a"
    log: Annotated[list[str], Append]


async def test_a_new_field_gets_its_default_once_and_old_code_carries_it(thread):
    counter = itertools.count(1)

    class New(Old):
        ticket: int = Field(default_factory=lambda: next(counter))
        notes: Annotated[list[dict[str, float]], Append]

    await thread.after(Old, {"log": "old"})
    ticket = (await thread.after(New, {"notes": {"z": 1.0, "a": 0.1}})).ticket
    await thread.after(Old, *[{"name": str(n) * 5000} for n in range(10)])  # Enough to cause a snapshot.
    state = await thread.state(New)
    assert (state.ticket, repr(state.notes), state.log) == (ticket, "[{'z': 1.0, 'a': 0.1}]", ["old"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"title": (str, "")}, '"name".*"title".*rename'),
        ({"name": (str, ""), "owner": (str, ...)}, 'required channel "owner"'),
        ({"name": (int, 0)}, '"name" no longer fits'),
        ({"name": (str, Field("", min_length=2))}, '"name" no longer fits'),
    ],
)
async def test_a_model_that_cannot_hold_the_thread_leaves_it_untouched(thread, fields, message):
    await thread.after(Old, {"log": "old"})
    before = await thread.read(Old)
    with pytest.raises(IncompatibleThreadError, match=f"{message}.*upgrades="):
        await thread.after(create_model("New", log=(Annotated[list[str], Append], []), **fields))
    after = await thread.read(Old)
    assert (after.checkpoint_id, after.status, after.state) == (before.checkpoint_id, "done", before.state)
