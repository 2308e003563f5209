"""The route that follows one run."""

from typing import Annotated, Final

import anyio
from fastapi import APIRouter, Header, Query, Request, Response
from starlette.types import Message, Receive, Scope, Send

from runfold import sse
from runfold.ops import runs
from runfold.producers.gateway.errors import GatewayError
from runfold.runtime.runtime import Runtime
from runfold.schemas.names import checked_name
from runfold.server.access import Caller
from runfold.server.api.dependencies import Reader, TheRuntime, json_of

RECHECK_S: Final = 5

router: Final = APIRouter(tags=["Runs"])


class _RunStream(Response):
    def __init__(self, runtime: Runtime, run_id: str, caller: Caller, *, from_start: bool) -> None:
        super().__init__()
        self._runtime, self._run_id, self._caller, self._from_start = runtime, run_id, caller, from_start

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller, from_start = self._caller, self._from_start
        if caller.is_verified:
            receive = _while_admitted(scope, receive)
        await sse.serve_events(
            self._runtime, self._run_id, caller.tenant, caller, scope, receive, send, from_start=from_start
        )


def _while_admitted(scope: Scope, receive: Receive) -> Receive:
    """Has the client count as gone once its session has ended or its token has expired."""

    async def receive_or_end() -> Message:
        while True:
            with anyio.move_on_after(RECHECK_S):
                return await receive()
            try:
                await scope["state"]["check_again"]()
            except GatewayError:
                return {"type": "http.disconnect"}

    return receive_or_end


@router.get(
    "/runs/{run_id:runfold_id}/stream",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {}}, "description": "Events, as `runfold tail --json` prints them"},
        204: {"description": "The run has ended, and has no further event"},
    },
)
def stream_run(
    run_id: str,
    request: Request,
    caller: Reader,
    runtime: TheRuntime,
    from_start: Annotated[bool, Query(description="If false, it begins now. Last-Event-ID outranks it.")] = True,
    last_event_id: Annotated[str | None, Header(description="The `id` of the last event that was received.")] = None,
) -> Response:
    """Follows a run as server-sent events, from its start until it has ended. It waits for one that has not begun."""
    if request.scope["raw_path"].lower().endswith(b"%2fstream"):  # That is the end of a run's id.
        return json_of(runs.read_run(runtime, f"{run_id}/stream", visible_to=caller.tenant, wait=2))
    return _RunStream(runtime, checked_name("run id", run_id), caller, from_start=from_start)
