"""The examples behind one console, with some threads to look at. `make console` runs it."""
