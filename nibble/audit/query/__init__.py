"""Answers SQL queries over verified runs."""
