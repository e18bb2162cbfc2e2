"""The parts of comfyui/server.py, which makes a pool look like one ComfyUI to each caller."""
