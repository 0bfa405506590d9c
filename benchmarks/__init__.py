"""Speed and scale, each shown as a ratio within one run. `make bench` runs all of it."""
