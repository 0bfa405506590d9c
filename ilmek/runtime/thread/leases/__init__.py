"""A run's hold on its thread: keeping it, and taking it away."""
