"""Mixed load under injected faults: `make soak`."""
