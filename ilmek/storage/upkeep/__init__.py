"""Work over many threads at once: counting them, and dropping what is old."""
