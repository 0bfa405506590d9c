"""Hints between processes: `NOTIFY` on PostgreSQL, and one poll for all of an event loop's watchers."""
