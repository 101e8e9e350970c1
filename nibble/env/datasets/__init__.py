"""Loads datasets from lists, frames, files and the Hugging Face hub."""
