"""Implements `nibble import`, which turns another tool's log into a ledger that is marked as imported."""
