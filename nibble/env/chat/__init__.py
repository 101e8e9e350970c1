"""Turns conversations into tokens through a model's chat template, and tokens back into text."""
