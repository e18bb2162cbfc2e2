"""The steps of a route, one concern each. Each wraps the handler that follows it."""
