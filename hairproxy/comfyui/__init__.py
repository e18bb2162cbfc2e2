"""ComfyUI: its driver, saved workflows as endpoints, and the pool as one server."""
