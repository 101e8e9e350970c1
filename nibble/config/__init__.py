"""A run's settings: what there is, how they are read, their defaults, and which of them clash."""
