"""The ledger's format, and the code that writes, reads and checks it. docs/format.md is the specification."""
