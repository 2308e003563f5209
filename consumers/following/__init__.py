"""Follows background jobs at the provider to their end, and cancels them. docs/background.md describes both."""

from runfold.consumers.following.cancelling import CancelRefusedError, JobReport, NoSuchRunError, cancel_jobs
from runfold.consumers.following.jobs import keyed_upstreams
from runfold.consumers.following.leases import hint
from runfold.consumers.following.loop import following

__all__ = ["CancelRefusedError", "JobReport", "NoSuchRunError", "cancel_jobs", "following", "hint", "keyed_upstreams"]
