"""Signals and waiting inputs in SQL."""
