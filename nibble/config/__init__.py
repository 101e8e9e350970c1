"""A run's settings: their definitions, how they are read, their defaults, and which of them conflict."""
