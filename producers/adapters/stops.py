"""The ways in which a provider can end a call. Each adapter maps its API's words to these."""

from typing import Final, NamedTuple

from runfold.schemas import Reason, State


class Stop(NamedTuple):
    state: State
    reason: Reason | None = None
    refused: bool = False


DONE: Final = Stop(State.COMPLETED)
WANTS_TOOL: Final = Stop(State.WAITING_FOR_TOOL, Reason.TOOL_REQUESTED)
WANTS_APPROVAL: Final = Stop(State.WAITING_FOR_APPROVAL, Reason.APPROVAL_REQUESTED)
PAUSED: Final = Stop(State.IN_PROGRESS, Reason.PAUSED)

TOKEN_LIMIT: Final = Stop(State.INCOMPLETE, Reason.TOKEN_LIMIT)
PROVIDER_LIMIT: Final = Stop(State.INCOMPLETE, Reason.PROVIDER_LIMIT)
REFUSED: Final = Stop(State.INCOMPLETE, Reason.REFUSAL, refused=True)
FILTERED: Final = Stop(State.INCOMPLETE, Reason.CONTENT_FILTER, refused=True)
INVALID_ARGUMENTS: Final = Stop(State.INCOMPLETE, Reason.INVALID_ARGUMENTS)
INVALID_OUTPUT: Final = Stop(State.INCOMPLETE, Reason.INVALID_OUTPUT)
STOPPED: Final = Stop(State.INCOMPLETE, Reason.PROVIDER_STOPPED)
UNKNOWN: Final = Stop(State.INCOMPLETE, Reason.UNKNOWN_STOP)
GAP: Final = Stop(State.INCOMPLETE, Reason.GAP)
CUT: Final = Stop(State.INCOMPLETE, Reason.STREAM_CUT)

CANCELLED: Final = Stop(State.CANCELLED, Reason.PROVIDER_CANCELLED)
FAILED: Final = Stop(State.FAILED, Reason.PROVIDER_ERROR)
HTTP_ERROR: Final = Stop(State.FAILED, Reason.HTTP_ERROR)

LIVE_STATUSES: Final = {"queued": State.CREATED, "in_progress": State.IN_PROGRESS}
"""The statuses of a job that has not ended, in Responses and in Interactions."""
