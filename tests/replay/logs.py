"""Puts hand-made records in an embedded log, and takes them out as retention would."""

from runfold.log.records import Bundle, Owner
from tests.events import records_of


def append(ledger, *runs):
    """Each run is a list of events, or of a key and a value. They are folded as one batch."""
    core = ledger._core
    records = [record for run in runs for record in records_of(run)]
    core.backend.log.append([Bundle(Owner(each.key.decode()), ["marker"], [each.value]) for each in records])
    core.refresh()


def forget_first(ledger, count):
    with ledger._core.backend.log.file.transaction(writes=True) as db:
        db.execute("DELETE FROM bundles WHERE last_offset < ?", (count,))
