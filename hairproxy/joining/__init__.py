"""Workers that announce themselves, and leave again, while the gateway runs."""
