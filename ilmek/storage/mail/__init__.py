"""What waits for a thread: signals in its mailbox, and inputs that came while it was unfinished."""
