"""How one kind of worker is probed, and runs one request."""
