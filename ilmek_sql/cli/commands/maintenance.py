"""`prune`, `expire` and `delete`, which free space."""

import click

from ilmek import StorageError
from ilmek_sql.cli.command import Invocation, command, existing_thread
from ilmek_sql.cli.pages import every
from ilmek_sql.cli.parameters import COUNT, duration
from ilmek_sql.cli.text import counted, in_words

_dry_run_option = click.option("--dry-run", is_flag=True, help="Only count.")


@command()
@click.argument("thread_id", metavar="[THREAD]", required=False)
@click.option("--keep", type=COUNT, default=1, metavar="N", help="How many of each thread's newest checkpoints stay.")
@click.option("--keep-answers", is_flag=True, help="Keep who answered what.")
@_dry_run_option
async def prune(invocation: Invocation, thread_id: str | None, keep: int, keep_answers: bool, dry_run: bool) -> None:
    """Drop old checkpoints and their journals.

    It prunes THREAD, or every thread. State and open pauses stay.
    """
    async with invocation.checkpointer() as checkpointer:
        if thread_id is not None:
            await existing_thread(checkpointer, thread_id)

        async def count_threads() -> int:
            total = 0
            async for _ in every(checkpointer.threads):
                total += 1
            return total

        if thread_id is None:
            dropped = await invocation.output.with_progress(
                "Threads",
                count_threads,
                lambda advance: checkpointer.prune(
                    keep=keep, keep_answers=keep_answers, dry_run=dry_run, on_progress=advance
                ),
            )
        else:
            dropped = await checkpointer.prune(thread_id, keep, keep_answers=keep_answers, dry_run=dry_run)
    sentence = f"{'Would drop' if dry_run else 'Dropped'} {counted(dropped, 'checkpoint')}."
    invocation.output.result(sentence, checkpoints=dropped, dry_run=dry_run)


@command()
@click.argument("age", type=duration, metavar="[DURATION]", required=False)
@click.option("--older-than", type=duration, metavar="DURATION", help="The same as the argument.")
@_dry_run_option
async def expire(invocation: Invocation, age: float | None, older_than: float | None, dry_run: bool) -> None:
    """Delete threads that finished long ago.

    It deletes those that have been done or cancelled for DURATION, such as 30d or 12h.
    """
    ages = [each for each in (age, older_than) if each is not None]
    if len(ages) != 1:
        raise click.UsageError("say once how old a finished thread must be, as in `ilmek expire --older-than 30d`.")
    async with invocation.checkpointer() as checkpointer:
        deleted = await invocation.output.with_progress(
            "Threads",
            lambda: checkpointer.expire(ages[0], dry_run=True),
            lambda advance: checkpointer.expire(ages[0], dry_run=dry_run, on_progress=advance),
        )
    what = f"{counted(deleted, 'thread')} that finished at least {in_words(ages[0])} ago"
    invocation.output.result(f"{'Would delete' if dry_run else 'Deleted'} {what}.", threads=deleted, dry_run=dry_run)


@command()
@click.argument("thread_id", metavar="THREAD")
async def delete(invocation: Invocation, thread_id: str) -> None:
    """Delete a thread with all that is stored of it.

    It works in any status, and stops a run that holds the thread. `ilmek export` makes a copy first.
    """
    async with invocation.checkpointer() as checkpointer:
        try:
            status: str = (await existing_thread(checkpointer, thread_id)).status
        except StorageError:  # if the database is at fault, deleting fails too
            status = "damaged"
        await checkpointer.delete_thread(thread_id)
    invocation.output.result(f'Deleted thread "{thread_id}", which was {status}.', thread_id=thread_id, status=status)
