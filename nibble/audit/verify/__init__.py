"""Checks that a run is intact, and compares the settings and code of two runs."""
