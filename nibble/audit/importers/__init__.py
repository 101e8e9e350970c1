"""`nibble import`: turns another tool's log into a ledger that says that it was imported."""
