"""Asking a thread to stop, and the storage by which a live run in another process learns of it."""
