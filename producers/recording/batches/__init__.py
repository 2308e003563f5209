"""Records batches of model calls. docs/guides/batches.md describes them."""
