"""Builds a run's summary, its HTML report, its badge, and the page that says how to verify a published copy."""
