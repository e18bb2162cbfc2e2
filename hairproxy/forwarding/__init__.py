"""Takes a request to a worker, and to another if that fails. No I/O of its own."""
