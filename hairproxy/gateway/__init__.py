"""What outlives a reload, and how a config is applied to it."""
