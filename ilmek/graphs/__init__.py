"""Graphs: building them, and working out which tasks come next. Nothing here touches storage or the event loop."""
