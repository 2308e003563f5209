"""The route that scores a run."""

from typing import Final

from fastapi import APIRouter
from pydantic import Field, StrictBool, StrictFloat, StrictStr

from runfold.ops.scores import draft_of, give_checked_score
from runfold.producers.gateway.errors import GatewayError
from runfold.schemas.scores import MAX_COMMENT_CHARS, ScoreSource
from runfold.server.api import runs  # noqa: F401  It registers the path convertor.
from runfold.server.api.dependencies import Name, RequestBody, TheRuntime, Writer
from runfold.workflows.authority.principals import looks_verified

router: Final = APIRouter(tags=["Runs"])


class GivenScore(RequestBody):
    name: Name
    value: StrictBool | StrictFloat | StrictStr
    """A boolean, a finite number or a category."""
    comment: str | None = Field(None, max_length=MAX_COMMENT_CHARS)
    actor: Name | None = None
    """On whose behalf it is given, such as an end user. By default the token's name. A verified person has no other."""


@router.post("/runs/{run_id:runfold_id}/scores", status_code=204)
def give_score(run_id: str, given: GivenScore, caller: Writer, runtime: TheRuntime) -> None:
    """Scores a run, which never changes its state. It is in the log of record when this returns.

    It replaces an earlier score of the same name, actor and source. The source is `operator` only for an operator's
    token in its own name.
    """
    actor = given.actor or caller.name
    if actor != caller.name and (caller.is_verified or looks_verified(actor)):
        raise GatewayError(
            403, "forbidden", "Verified people score only in their own names, and nobody else in theirs."
        )
    is_operators = caller.role == "operator" and actor == caller.name
    source = ScoreSource.OPERATOR if is_operators else ScoreSource.APPLICATION
    score = draft_of(given.name, given.value, given.comment, actor, source)
    give_checked_score(runtime, run_id, score, tenant=caller.tenant)
