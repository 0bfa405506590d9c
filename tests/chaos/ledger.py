"""What really happened, in a file that every process appends to and the database knows nothing of."""

import json
import os


class Ledger:
    def __init__(self, path):
        self._writing = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._path = path
        self._read = 0

    def note(self, kind, thread, **fields):
        # One appending write, so that lines never mix. The leading newline ends any line that a kill cut short.
        os.write(self._writing, f"\n{json.dumps({'kind': kind, 'thread': thread, **fields})}\n".encode())

    def news(self):
        """The notes made since the last call."""
        with open(self._path, "rb") as file:
            file.seek(self._read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read += len(whole) + len(newline)
        return [json.loads(line) for line in whole.splitlines() if line.endswith(b"}")]

    def close(self):
        os.close(self._writing)
