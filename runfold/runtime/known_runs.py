"""What a process can learn of a run's earlier entries: whose the run is, and the terms under which it is recorded."""

import contextlib
import functools
from collections.abc import Mapping
from typing import NamedTuple

from runfold.log.local.log import LocalLog
from runfold.log.local.run_index import IndexedRun, remembered
from runfold.log.records import LogError, RunKey
from runfold.producers.recording.recorder import Recorder
from runfold.projections.store.database import Database, DatabaseError
from runfold.projections.store.increments import DAMAGE
from runfold.projections.store.terms import StoredTerms, TermsReader
from runfold.projections.views.queries import Queries
from runfold.runtime.lookups import Lookups
from runfold.schemas import Entry, Terms
from runfold.schemas.terms import allows_content, lowest, strictest, terms_of
from runfold.settings import Settings


class KnownRun(NamedTuple):
    """What is known of a run's earlier entries."""

    owner: RunKey
    terms: Terms | None = None
    """None if no entry is known, though there may be some elsewhere."""
    seen: Mapping[str, int] = {}
    """See `Queries.latest`."""
    session: str | None = None
    user: str | None = None
    spend_cap: float | None = None


class KnownRuns:
    """Looks runs up in this process's open entries, in the local log and in the projections."""

    def __init__(
        self, settings: Settings, recorder: Recorder, log: LocalLog, database: Database, queries: Queries
    ) -> None:
        self._settings, self._recorder, self._log, self._queries = settings, recorder, log, queries
        self._folded_terms = TermsReader(database)
        self._is_shared = bool(settings.kafka or settings.database_url)
        self.lookups = Lookups()

    def get(self, run_id: str, *, waits: bool = False, with_order: bool = False) -> KnownRun:
        """Returns what the three sources know of the run.

        A source that fails is passed over, as an ordinary run must go on, and so is a database that is slow, unless
        the caller `waits` or the run is known to be consequential. The fold still sees every entry.
        """
        entries = self._recorder.entries_of(run_id)
        known, stated = [entry.owner for entry in entries], [terms_of(entry.entry) for entry in entries]
        named: list[Entry | IndexedRun | StoredTerms] = [entry.entry for entry in entries]
        with contextlib.suppress(LogError):
            if owner := self._log.owner(run_id):
                known.append(owner)
                named.insert(0, indexed := remembered(self._log.file, run_id))
                stated += filter(None, [indexed.terms])
        seen: dict[str, int] = {}
        cap = None
        if self._is_shared or ((known or waits) and not stated):
            query = functools.partial(self._folded, run_id, with_order=with_order and self._is_shared)
            with contextlib.suppress(DatabaseError):
                folded, seen = self.lookups.ask(query, waits=waits or any(each.consequential for each in known))
                if folded:
                    cap = folded.spend_cap
                    named.insert(0, folded)
                    known.insert(0, RunKey(run_id, folded.workflow, folded.tenant, folded.consequential))
                    stated += [folded.terms] if folded.workflow or folded.terms.metadata_only else []
        owner = RunKey(
            run_id,
            next((each.workflow for each in known if each.workflow), None),
            next((each.tenant for each in known if each.tenant), None),
            any(each.consequential for each in known),
        )
        session = next((each.session for each in named if each.session), None)
        user = next((each.user for each in named if each.user), None)
        cap = lowest(cap, *(each.spend_cap for each in stated))
        return KnownRun(owner, strictest(stated) if stated else None, seen, session, user, cap)

    def _folded(self, run_id: str, *, with_order: bool) -> tuple[StoredTerms | None, dict[str, int]]:
        try:
            folded = self._folded_terms.of(run_id)
            return folded, self._queries.latest(run_id) if folded and with_order else {}
        except DAMAGE:  # Its terms cannot be read.
            row = self._queries.owner(run_id)
            return StoredTerms(*row, Terms(metadata_only=True)) if row else None, {}

    def allows_content(self, run: KnownRun) -> bool:
        """Returns whether what is written about a run from outside it may have content.

        It may not if the run could have entries whose terms are unknown here.
        """
        if run.terms is None and (self._is_shared or run.owner.workflow):
            return False
        has_hook = self._recorder.recorder_context.redactor is not None
        return self._settings.capture == "full" and allows_content(run.terms or Terms(), has_hook=has_hook)
