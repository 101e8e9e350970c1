"""What a run is given: its model, its environments, and their prompts as tokens."""
