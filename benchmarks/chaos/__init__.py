"""Kills, freezes and restores everything under load, then checks the ledger against a record of what was sent."""

from benchmarks.chaos.trial import main

__all__ = ["main"]
