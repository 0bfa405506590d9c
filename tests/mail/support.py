from ilmek.storage import Mailboxes


async def in_mailbox(checkpointer, thread_id="t", *, set_aside=False):
    _, rows = await checkpointer.extension(Mailboxes).read_mailbox(thread_id, set_aside=set_aside, limit=20_000)
    return [row.value.strip('"') for row in rows]


async def due(checkpointer, graph="g"):
    return [info.thread_id for info in await checkpointer.due(graph)]


async def status(checkpointer, thread_id="t"):
    return (await checkpointer.describe(thread_id)).status
