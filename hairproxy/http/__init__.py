"""HTTP/1.1 over sockets and TLS, as a server and as a client. It knows nothing of routes."""
