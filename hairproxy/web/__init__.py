"""The public HTTP server."""
