"""Follows a run while it is being written: in a terminal, a notebook or another tool's dashboard."""
