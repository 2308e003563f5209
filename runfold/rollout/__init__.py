"""Moving a workflow between providers, one layer at a time, on evidence from the ledger."""
