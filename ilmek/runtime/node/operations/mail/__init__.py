"""Operations on what other threads and the application send: signals, and children."""
