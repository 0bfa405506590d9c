"""The order in which workers take threads, the limits on them, and the ticks of schedules."""
