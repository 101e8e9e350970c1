"""Runs the user's rewards, tools and games in worker processes, where they cannot hang or crash a run."""
