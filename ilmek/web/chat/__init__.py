"""The chat protocols. `turns.py` and `replies.py` do the work, and a module for each protocol spells it."""
