"""The columns that hold users' values. Writes, reads, `raw_rows` and `rekey` all go by this list."""

ENCRYPTED: dict[str, dict[str, tuple[str, ...]]] = {
    "ilmek_threads": {"error": ("uid", "thread_id")},
    "ilmek_checkpoints": {
        "state": ("uid", "seq", "parent", "is_snapshot"),
        "tasks": ("uid", "seq", "parent", "is_snapshot"),
    },
    "ilmek_journal": {"value": ("uid", "scope", "seq", "task", "key", "kind", "at")},
    "ilmek_pauses": {"document": ("token", "thread_id", "graph", "node")},
    "ilmek_events": {"events": ("uid", "cursor")},
    # A signal with a reason still has its value, which ties the row to its thread.
    "ilmek_signals": {"value": ("key", "thread_id", "name", "sender"), "reason": ("key",)},
    "ilmek_inputs": {"value": ("uid", "number"), "reason": ("uid", "number")},
}
"""By table and column, the row's other columns that a value is bound to: it opens only while they are unchanged.

Each write of the value must know them, and a write that changes them writes the value too.
They are part of the stored format.
"""
