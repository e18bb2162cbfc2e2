"""Workers: their health, their slots, the queue for them, and retries."""
