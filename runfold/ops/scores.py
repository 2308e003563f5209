"""Giving scores. Each is a stream of its own, so that neither its arrival nor its loss bears on its run."""

from runfold.ops.tenancy import tenant_to_append_as
from runfold.producers.recording.entry import OpenEntry, new_id
from runfold.runtime.known_runs import KnownRun
from runfold.runtime.runtime import Runtime
from runfold.schemas import Act, Detail, Draft, Kind, Terms
from runfold.schemas.errors import UsageError
from runfold.schemas.names import checked_name
from runfold.schemas.scores import MAX_COMMENT_CHARS, STREAM_PREFIX, ScoreSource, score_of
from runfold.schemas.terms import strictest, terms_of


def draft_of(
    name: str, value: object, comment: str | None, actor: str | None, source: ScoreSource = ScoreSource.APPLICATION
) -> Draft:
    """Returns a score for one of the functions below. Raises if it cannot be stored as it is."""
    text = None if comment is None else str(comment)
    if text and len(text) > MAX_COMMENT_CHARS:
        raise UsageError(f"The comment has {len(text):,} characters; the limit is {MAX_COMMENT_CHARS:,}.")
    act = Act(actor=None if actor is None else checked_name("actor", actor))
    return Draft(Kind.SCORE, text or None, Detail(act=act, score=score_of(name, value, source.value)))


def give_score(runtime: Runtime, run_id: str, score: Draft, id_prefix: str = "") -> None:
    """Records a score from outside the run. Raises LogError if the local log does not take it."""
    runtime.check_open()
    runtime.append(checked_name("run id", run_id), [score], STREAM_PREFIX + id_prefix + new_id())
    runtime.commit_or_raise(f"The score of the run {run_id!r}")


def give_checked_score(runtime: Runtime, run_id: str, score: Draft, *, tenant: str | None) -> None:
    """Records the score of a caller that is not trusted, and waits until the log of record has it.

    The run must exist and, with a `tenant`, be that tenant's.
    """
    runtime.refresh()
    tenant_to_append_as(runtime, checked_name("run id", run_id), None, callers_tenant=tenant, may_begin=False)
    give_score(runtime, run_id, score)
    runtime.make_durable("A score")


def give_score_in_entry(runtime: Runtime, entry: OpenEntry, score: Draft) -> None:
    """Records a score under the entry's terms, and does not wait."""
    runtime.check_open()
    terms = strictest([terms_of(entry.entry), Terms(metadata_only=not entry.keeps_values)])
    runtime.append(KnownRun(entry.owner, terms), [score], STREAM_PREFIX + new_id())
