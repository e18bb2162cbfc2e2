"""What each caller uses, and what its quota allows."""
