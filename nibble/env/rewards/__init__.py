"""Loads a user's reward function, and holds the ready-made rewards."""
