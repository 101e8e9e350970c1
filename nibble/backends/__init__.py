"""What `nibble.train` runs: its settings, the checks before launch, and the trainers."""
