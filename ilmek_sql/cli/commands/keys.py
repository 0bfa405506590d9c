"""`db rekey`."""

import time
from dataclasses import asdict

from ilmek_sql import RekeyReport
from ilmek_sql.cli.command import KEYS_VARIABLE, Invocation, command, keys_in_environment
from ilmek_sql.cli.failures import Failure
from ilmek_sql.cli.text import counted

_SECONDS_BETWEEN_REMARKS = 2.0


@command()
async def rekey(invocation: Invocation) -> None:
    """Encrypt all values with the first key.

    It takes the keys from ILMEK_KEYS, newest first. It is safe beside live runs, and can be stopped and run again.
    """
    if keys_in_environment() is None:
        raise Failure(f"there is no key to move to; set {KEYS_VARIABLE} to the new key and the old ones, as NEW,OLD")
    output, next_remark = invocation.output, 0.0

    def on_progress(column: str, rows: int) -> None:
        nonlocal next_remark
        if rows and time.monotonic() >= next_remark:
            next_remark = time.monotonic() + _SECONDS_BETWEEN_REMARKS
            output.remark(f"Passed {counted(rows, 'row')} of {column}.")

    async with invocation.checkpointer() as checkpointer:
        report = await checkpointer.rekey(on_progress=on_progress)
    sentence = f"Moved {counted(report.moved, 'value')} to the first key, whose id is {report.key_id}."
    if report.is_complete:
        sentence += (
            " Every value is now under it. Once every process has it first, the other keys may be dropped;"
            " backups still need theirs."
        )
    output.result(sentence, **asdict(report), is_complete=report.is_complete)
    if not report.is_complete:
        raise Failure(f"keep the old keys: {'; '.join(_obstacles(report))}")


def _obstacles(report: RekeyReport) -> list[str]:
    found = [
        f"the key whose id is {key_id} is needed for {counted(count, 'value')}, so add it to {KEYS_VARIABLE}"
        for key_id, count in report.missing_keys.items()
    ]
    if report.damaged:
        found.append(f"it found {counted(report.damaged, 'damaged value')}, so restore or delete their threads")
    if report.left:
        found.append(
            f"the last pass still found {counted(report.left, 'value')} plain or under an old key, "
            "so give every process the new key first, and run this again"
        )
    return found
