"""Reads runs, to verify, query, watch, report on and publish them. Nothing here imports torch or the trainer."""
