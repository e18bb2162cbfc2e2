"""Turning base64 images in JSON replies into stored files and URLs."""
