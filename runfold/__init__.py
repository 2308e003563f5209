"""A run ledger for LLM workflows."""
