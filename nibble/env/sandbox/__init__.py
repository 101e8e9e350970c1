"""Runs code that a model wrote, on this machine under bubblewrap or on a remote service."""
