"""Reading a run: verification, SQL, reports and publishing. Needs no training stack."""
