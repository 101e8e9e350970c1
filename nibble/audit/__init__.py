"""Reads runs, to verify, query, watch, report on and publish them. Nothing here needs the training stack."""
