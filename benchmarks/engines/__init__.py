"""The same workloads on each engine. A module gives `Engine`, an async context manager with a method for each."""
