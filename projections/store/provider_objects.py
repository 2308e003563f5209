"""The objects that providers keep of a run's calls: what a webhook names, and what the poller fetches."""

from collections.abc import Collection, Iterable
from typing import Final, NamedTuple

from runfold.projections.fold.batches import is_batch, progress_of
from runfold.projections.fold.calls import Call, beginning
from runfold.projections.store.database import storable
from runfold.schemas import Purpose

PROVIDERS: Final = ("openai", "gemini", "anthropic")


class StoredObject(NamedTuple):
    """A row of `runfold_objects`."""

    provider: str
    object_id: str
    run_id: str
    call_id: str
    created_here: bool
    """The run holds the request that made it, and has not merely fetched it."""
    running: bool
    """It is a background job, and the run holds no word from the provider that it has ended."""
    credential: str | None
    host: str | None


def provider_of(call: Call) -> str | None:
    provider = (call.request.api or "").partition(".")[0]
    return provider if provider in PROVIDERS else None


def calls_by_object(calls: Iterable[Call]) -> dict[tuple[str, str], Call]:
    """Returns calls by provider and object id. A reused id goes to the latest call, and imported calls have none."""
    return {
        (provider, object_id): call
        for call in calls
        if (call.request.stored or call.request.background) and not call.request.imported
        if (object_id := call.object_id) and "\0" not in object_id and (provider := provider_of(call))
    }


def objects_of(run_id: str, calls: Iterable[Call]) -> list[StoredObject]:
    return [
        StoredObject(
            provider,
            each,
            run_id,
            storable(call.exchanges[0].stream.id),
            call.request.purpose == Purpose.CREATE,
            call.may_be_running and each == object_id,
            storable(call.request.credential),
            storable(call.request.host),
        )
        for (provider, object_id), call in calls_by_object(calls).items()
        for each in dict.fromkeys([object_id, *_files_of(call)])
    ]


def _files_of(call: Call) -> list[str]:
    """Returns the ids of a batch's files of results, by which a download finds its batch."""
    files = progress_of(call).latest.sources.values() if is_batch(call) else ()
    return [each for each in files if each and "\0" not in each]


class RunObjects:
    """One run's objects as they were last saved. It assumes that its changes are saved."""

    __slots__ = ("_active", "_retired", "_saved")

    def __init__(self) -> None:
        self._saved: dict[tuple[str, str], StoredObject] = {}
        self._active: Collection[tuple[str, str]] = ()
        self._retired: dict[tuple[str, str], Call] = {}
        """The latest call with each id in the run's history."""

    def retire(self, calls: Iterable[Call], among: Iterable[Call]) -> None:
        """Takes note that these, among the calls of the last update, will be left out of later ones."""
        self._active = calls_by_object(among).keys()
        for key, call in calls_by_object(sorted(calls, key=beginning)).items():
            self._retired[key] = max(call, self._retired.get(key, call), key=beginning)

    def revive(self) -> None:
        """Undoes every `retire`, because the next update is of the whole run."""
        self._active, self._retired = (), {}

    def update(self, run_id: str, calls: list[Call]) -> list[StoredObject]:
        """Returns the objects that have changed. `calls` are those that have not retired."""
        if self._retired:
            before, self._active = self._active, calls_by_object(calls).keys()
            rivals = [call for key in {*before, *self._active} if (call := self._retired.get(key))]
            calls = sorted(calls + rivals, key=beginning)
        changed = [each for each in objects_of(run_id, calls) if self._saved.get(each[:2]) != each]
        self._saved.update((each[:2], each) for each in changed)
        return changed
