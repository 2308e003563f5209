"""Makes a run read-only as a shadow is, for tests of the layers below a rollout."""

from types import SimpleNamespace

from runfold.producers.recording.entry import Restriction
from runfold.run import EntryOptions, set_entry_options


def as_read_only(run):
    def nothing(*arguments):
        return None

    serving = SimpleNamespace(
        restriction=Restriction("bundle", read_only=True),
        calls=SimpleNamespace(admit=nothing, first_attempt=nothing),
        labels={},
        begin=nothing,
        serves=nothing,
        refresh=nothing,
    )
    set_entry_options(run, EntryOptions(serving=serving))
    return run
