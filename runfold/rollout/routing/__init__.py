"""Chooses a target by what is known of it, and leaves it only while that is safe. See `docs/guides/routing.md`."""

from runfold.rollout.routing.ranking import NoRouteError, route
from runfold.rollout.routing.router import Router

__all__ = ["NoRouteError", "Router", "route"]
