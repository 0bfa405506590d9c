"""Storing the events of a run whose graph has `publish=True`."""
