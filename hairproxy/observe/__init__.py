"""The request log, metrics, spans and the dashboard's history."""
