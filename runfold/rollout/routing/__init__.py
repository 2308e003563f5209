"""Chooses a target by what is known of it, and leaves it only while that is safe. See `docs/guides/routing.md`."""
