"""Sorts the ways in which a request can end."""

from hairproxy.errors import Cause

PROBES = frozenset(("/healthz", "/readyz", "/gateway-health", "/metrics"))
SERVED = frozenset(("ok", "accepted", "preflight"))
# Failures of the gateway or of a worker, whatever status the client was shown.
OURS = frozenset(
    [cause.label for cause in Cause if cause.status >= 500]
    + ["upstream_error", "worker_unavailable", "reply_cut"]
)
