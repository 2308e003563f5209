"""Finds out what a target can do, and remembers it. See `docs/guides/routing.md`."""
