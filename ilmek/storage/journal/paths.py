"""Task paths, which are stored.

A task's path is its name, `node` or `node#n`. Inside a subgraph it is `<caller's path>/<key>/<scope>/<name>`.
"""

Address = tuple[str, str]  # a task's path and a key


def call_path(caller: str, key: str) -> str:
    return f"{caller}/{key.replace('%', '%25').replace('/', '%2F')}"


def with_callers(task: str) -> list[str]:
    """The paths from the root graph's task down to this one."""
    parts = task.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1, 3)]


def node_of(task: str) -> str:
    return task.rpartition("/")[2].partition("#")[0]


def backoff_key(key: str, attempts: int) -> str:
    """The key of a step's timer between attempts. No other key has a space after its number."""
    return f"{key} backoff {attempts}"


def wakeup_key(key: str) -> str:
    return f"{key} woke"


def put_off_key(key: str) -> str:
    """For a cancellation that came while the operation's outcome waited for its turn."""
    return wakeup_key(f"{key} cancelled")


def sleep_key(key: str) -> str:
    """For an `asyncio.sleep` that follows the operation."""
    return f"{key} asleep"


def is_sleep_key(key: str) -> bool:
    """Also true of the key under which its cancellation is recorded."""
    return " asleep" in key.rpartition("#")[2]


def finishing_key(key: str) -> str:
    return f"{key} finishing"


def owner_key(key: str) -> str:
    """The key of the operation that a key belongs to: the step for its backoff, else the key itself."""
    name, mark, number = key.rpartition("#")
    return name + mark + number.partition(" ")[0]
