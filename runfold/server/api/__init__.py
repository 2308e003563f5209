"""The JSON API. Every route says which right it needs, and reads only as the caller's tenant."""

from typing import Final

from fastapi import APIRouter

from runfold.server.api import (
    approvals,
    conversation,
    handlers,
    operations,
    quarantine,
    replay,
    rollout_traffic,
    rollouts,
    runs,
    scores,
    search,
    sessions,
    stats,
    status,
    stream,
)
from runfold.server.api.dependencies import Problem

router: Final = APIRouter(prefix="/api", responses={"default": {"model": Problem, "description": "An error"}})
for _module in (
    stream,
    conversation,
    search,
    runs,
    scores,
    sessions,
    replay,
    stats,
    rollouts,
    rollout_traffic,
    quarantine,
    approvals,
    operations,
    handlers,
    status,
):
    router.include_router(_module.router)
