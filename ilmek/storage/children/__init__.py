"""The link from a spawned thread to its parent."""
