"""A module for each command. All load for `--help`, so each imports the ledger, SQL and SDKs inside its function."""
