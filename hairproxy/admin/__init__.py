"""The admin listener: its API and dashboard."""
