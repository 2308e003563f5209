"""What the tools of one ledger share, and the interface through which they reach that ledger."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar, cast

from runfold.log.records import RunKey
from runfold.producers.context.spans import span_detail
from runfold.producers.recording.entry import OpenEntry, RecorderContext
from runfold.producers.recording.withholding import masked_result, secrets_in_use
from runfold.producers.tap.playback import PlaybackTransport
from runfold.projections.authority.restore import UnfoldedEvents
from runfold.projections.fold.facts import RunFacts
from runfold.projections.store.authority_tables import blocks
from runfold.projections.store.database import DatabaseError
from runfold.projections.views.models import RunSummary, RunView
from runfold.schemas import Detail, Draft, Event, Kind, Reason, Unknown
from runfold.schemas.terms import masked_id
from runfold.workflows.authority.store import Authority
from runfold.workflows.contracts import ToolContract
from runfold.workflows.errors import WorkflowError
from runfold.workflows.hosted.job_policies import JobPolicies
from runfold.workflows.policy import Policy

_Answer = TypeVar("_Answer")


class FoldedRun(Protocol):
    """What tools need of a `RunReader`."""

    @property
    def run(self) -> RunFacts: ...

    def events(self, streams: Collection[str]) -> list[Event]: ...


class ToolRuntime(RecorderContext, Protocol):
    """What tools need of their ledger. `Runtime` implements it, and describes each method."""

    @property
    def tool_context(self) -> "ToolContext": ...

    def append(
        self,
        run: str | RunKey,
        drafts: Sequence[Draft],
        stream_id: str | None = None,
        at: int | None = None,
        *,
        verbatim: bool = False,
    ) -> None: ...

    def commit(self) -> None: ...

    def make_durable(self, what: str) -> None: ...

    def refresh(self) -> None: ...

    def allows_content(self, run_id: str) -> bool: ...

    def look_up(self, query: Callable[[], _Answer], *, waits: bool = False) -> _Answer: ...

    def summary(self, run_id: str) -> RunSummary | None: ...

    def view(self, run_id: str) -> RunView: ...

    def folded(self, run_id: str) -> FoldedRun: ...

    def events(self, run_id: str, streams: Collection[str]) -> list[Event]: ...


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """The ledger, the authority tables and the policy by which tools run. A trial replaces the last two."""

    runtime: ToolRuntime
    authority: Authority
    policy: Policy
    is_shared: bool
    """Whether every process that can write to the log also has this database."""
    keeps_content: bool
    folder: Path
    catch_up: Callable[[str], Mapping[str, UnfoldedEvents]] | None
    """See `Backend.catch_up`. None if the log says nothing of these claims, as in a trial or a playback."""
    playback: PlaybackTransport | None = None
    """If there is one, it answers for every tool."""

    def check_fit_for(self, contract: ToolContract) -> None:
        if contract.writes and not self.is_shared:
            raise WorkflowError(
                f"The write tool {contract.name} needs a database that every process shares, or two could send one "
                "operation. With RUNFOLD_KAFKA, set RUNFOLD_DATABASE_URL to PostgreSQL."
            )

    @functools.cached_property
    def job_policies(self) -> JobPolicies:
        return JobPolicies(self.authority.database if self.is_shared else None)

    def announce(self, subject_id: str, drafts: Sequence[Draft], *, but: Collection[str] = ()) -> None:
        """Appends events to the runs that have met an operation or an approval."""
        for run_id in self.authority.watchers_of(subject_id):
            if run_id not in but:
                self.runtime.append(run_id, drafts)

    def kept_reason(self, subject_id: str, reason: str | None) -> str | None:
        """Returns a reason to store with an operation or an approval, if the terms of each run that met it allow."""
        if not (reason and self.keeps_content and self._all_allow_content(subject_id)):
            return None
        draft = Draft(Kind.VERDICT, reason)  # A kind whose text is prose: a receipt's would be read as JSON.
        self.runtime.clean([draft])
        return draft.text or None

    def kept_id(self, operation_id: str, external_id: str, entry: OpenEntry | None = None) -> str:
        """Returns an effect's id as it may be stored.

        An effect's id comes from a tool's result, so it is masked where that would not be stored.

        One effect keeps the form in which it was first stored, or it would count as two.
        """
        masked = masked_id(operation_id, external_id)
        with contextlib.suppress(DatabaseError):  # The receipt must reach the log all the same.
            stored = {each.external_id for each in self.authority.attempts_at(operation_id)}
            if found := next((each for each in (external_id, masked) if each in stored), None):
                return found
        if entry is None:
            is_kept = self.kept_reason(operation_id, external_id) == external_id
        else:
            is_kept = self.storable(entry, text := json.dumps(external_id)) == text
            with contextlib.suppress(DatabaseError):  # Without the database, no other run gets it.
                is_kept = is_kept and self._all_allow_content(operation_id, but=entry.owner.run_id)
        return external_id if is_kept else masked

    def _all_allow_content(self, subject_id: str, *, but: str | None = None) -> bool:
        return all(self.runtime.allows_content(each) for each in self.authority.watchers_of(subject_id) if each != but)

    def storable(self, entry: OpenEntry, text: str) -> str | None:
        """Returns the text as far as the entry's capture level and the redaction hook allow."""
        if entry.entry.capture != "full":
            return None
        draft = Draft(Kind.TOOL_PROPOSED, text)
        self.runtime.clean([draft])
        return draft.text


def tool_context_of(entry: OpenEntry) -> ToolContext:
    """Returns the context in which the entry's tools run: its trial's, or else its ledger's."""
    if entry.trial_context is not None:
        return cast(ToolContext, entry.trial_context)
    return cast(ToolRuntime, entry.recorder_context).tool_context


class ToolEventWriter:
    """Writes the stream of one use of a tool."""

    def __init__(self, entry: OpenEntry) -> None:
        self._stream, self._entry, self._span = entry.new_stream(), entry, span_detail(entry)

    @property
    def entry(self) -> OpenEntry:
        return self._entry

    def write(self, kind: Kind, detail: Detail, text: str | None = None, error: BaseException | None = None) -> None:
        """Writes one event. That of a closing may have the traceback of an `error`."""
        if kind == Kind.TOOL_RECEIPT and text:
            text = masked_result(text, secrets_in_use())
        draft = Draft(kind, text or None, detail)
        if kind == Kind.TOOL_PROPOSED:
            detail.span = self._span
        if kind == Kind.TOOL_CLOSED:
            self._entry.hand_on(error)
            self._entry.clean_closing(draft, error, self._stream.secrets)
        else:
            self._entry.recorder_context.clean([draft], self._stream.secrets)
            self._entry.note_secrets(self._stream.secrets)
        self._stream.write([draft])


def earlier_stop(tool_context: ToolContext, run_id: str) -> Unknown | None:
    """Returns the stop of an earlier entry, in whichever process, by the block that it set before any fold."""
    with contextlib.suppress(DatabaseError), tool_context.authority.transaction() as (db, _):
        if db.execute(blocks.select().filter_by(scope=f"run:{run_id}", cause=Reason.UNKNOWN_EVENT.value)).first():
            return Unknown(category="event", type="of an earlier entry")
    return None
