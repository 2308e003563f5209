"""Follows background jobs at the provider to their end."""

from runfold.consumers.following.leases import hint

__all__ = ["hint"]
