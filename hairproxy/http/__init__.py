"""Sockets, TLS and outgoing HTTP."""
