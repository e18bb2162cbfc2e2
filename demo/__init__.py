"""Stand-in workers, and a gateway in front of them: `make demo`."""
