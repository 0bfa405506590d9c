"""Batch claims and the ticks of schedules."""
