"""The `hairproxy` command."""
