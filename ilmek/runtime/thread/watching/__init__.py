"""What a live run learns from outside: that its thread was stopped, cancelled or answered."""
