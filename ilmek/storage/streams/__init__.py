"""Stored events: their cursors, their rows, those who read them, and how long they are kept."""
