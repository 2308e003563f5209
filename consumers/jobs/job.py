"""A background job as the projections know it: whose key reaches it, and whether the application still reads it."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final, Protocol

from runfold.producers.providers import PROVIDERS, provider_name
from runfold.producers.recording.recorder import Recorder
from runfold.projections.fold.batches import is_batch
from runfold.projections.fold.calls import Call
from runfold.projections.fold.status import RunStatus
from runfold.projections.store.database import Database
from runfold.projections.store.provider_objects import calls_by_object
from runfold.projections.store.writer import Store
from runfold.schemas import Entry, Event, Purpose
from runfold.schemas.vocabulary import BatchApi
from runfold.settings import SettingsError
from runfold.upstreams import Upstream, Upstreams

JOB_ROUTES: Final = {name: provider.jobs for name, provider in PROVIDERS.items() if provider.jobs}
"""By the name of each provider whose jobs can be followed."""

PROVIDERS_WITH_JOBS: Final = tuple(provider_name(api) for api in BatchApi)
"""Each has batches, and some have background calls too."""

_GRACE: Final = 10_000_000
_SLOWEST_POLLING: Final = 300_000_000


class JobRuntime(Protocol):
    """The parts of the runtime that following and cancelling jobs use."""

    database: Database
    recorder: Recorder

    def refresh(self) -> None: ...

    def commit(self) -> None: ...

    def events(self, run_id: str, streams: Collection[str]) -> list[Event]: ...


def keyed_upstreams() -> Upstreams:
    """Returns the upstreams in the environment. Raises SettingsError if none has a key to follow jobs with."""
    upstreams = Upstreams.from_environment()
    if not can_follow(upstreams):
        raise SettingsError(
            "Following background jobs needs a key: set RUNFOLD_OPENAI_API_KEY, RUNFOLD_GEMINI_API_KEY, "
            "RUNFOLD_ANTHROPIC_API_KEY or RUNFOLD_UPSTREAM_NAME_API_KEY."
        )
    return upstreams


def can_follow(upstreams: Upstreams) -> bool:
    """Returns whether any upstream has a key for a provider with background jobs."""
    return any(serves(upstream, provider) for upstream in upstreams.values() for provider in PROVIDERS_WITH_JOBS)


def serves(upstream: Upstream, provider: str) -> bool:
    """Returns whether the upstream has a key that may be used with this provider."""
    return upstream.key is not None and upstream.provider in (None, provider)


def upstream_for(upstreams: Upstreams, provider: str, credential: str | None, host: str | None) -> Upstream | None:
    """Returns the upstream that a call names, else the one at the call's host. The log only chooses among settings."""
    for upstream in upstreams.values():
        fits = upstream.name == credential if credential else upstream.host == host
        if fits and serves(upstream, provider):
            return upstream
    return None


def missing_key_message(credential: str | None, host: str | None) -> str:
    return f"Settings hold no key for an upstream {f'named {credential}' if credential else f'at {host}'}."


@dataclass(frozen=True)
class Job:
    provider: str
    object_id: str
    call: Call
    status: RunStatus

    @property
    def run_id(self) -> str:
        return self.status.run.run_id

    def upstream(self, upstreams: Upstreams) -> Upstream | None:
        request = self.call.request
        return upstream_for(upstreams, self.provider, request.credential, request.host)

    def in_use_until(self, polled_elsewhere_at: int | None) -> int:
        """Returns the time until which the application counts as still reading or polling the job."""
        own = [each for each in self.call.exchanges if not each.request.errand]
        entries = self.status.evidence.entries or [Entry(workflow="")]
        between_beats = max(entry.expire_after_ms for entry in entries) * 500  # A live reader beats every third.
        readers = {each.stream.id.partition(".")[0] for each in own if each.is_open}
        streams = self.status.run.streams.values()
        times = [stream.last_at + between_beats for stream in streams if stream.id.partition(".")[0] in readers]

        pauses = [later.stream.first_at - earlier.stream.last_at for earlier, later in itertools.pairwise(own[-3:])]
        timeout = max(min(_GRACE, between_beats), min(2 * max(pauses, default=0), _SLOWEST_POLLING))
        last_seen = max(polled_elsewhere_at or 0, *(each.stream.last_at for each in own))
        return max([*times, last_seen + timeout])


def status_of(database: Database, run_id: str) -> RunStatus | None:
    run = Store(database).load([run_id])[run_id]
    return RunStatus(run) if run.streams else None


def running_jobs(status: RunStatus) -> list[Job]:
    """Returns the unended jobs that the run created. Polling an id gives no right to the keys in settings."""
    return [
        Job(provider, object_id, call, status)
        for (provider, object_id), call in calls_by_object(status.evidence.calls).items()
        if provider in JOB_ROUTES or is_batch(call)
        if call.may_be_running and call.request.purpose == Purpose.CREATE
    ]
