"""Stages, the flag, the kill switch and rollback. docs/rollout.md describes them."""
