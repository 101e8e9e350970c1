"""What every part of nibble shares: outcomes, fingerprints, the ledger and the recorder."""
