"""A run ledger for LLM workflows: a run reads completed only when the log proves it."""

from typing import TYPE_CHECKING

from runfold import lazy

if TYPE_CHECKING:
    from runfold.carrying import carry
    from runfold.core import Remaining
    from runfold.ledger import Ledger
    from runfold.log.records import LogError
    from runfold.producers.stopping import UnknownEventError
    from runfold.projections.views import RunView
    from runfold.run import Run
    from runfold.schemas import RunfoldError
    from runfold.settings import Settings
    from runfold.subscription import Subscription

__all__ = [
    "Ledger",
    "LogError",
    "Remaining",
    "Run",
    "RunView",
    "RunfoldError",
    "Settings",
    "Subscription",
    "UnknownEventError",
    "carry",
]

# Imported on first use, so that `runfold --help` and a subscriber's `runfold.schemas` stay light.
_HOMES = {
    "carry": "carrying",
    "Ledger": "ledger",
    "LogError": "log.records",
    "Remaining": "core",
    "Run": "run",
    "RunView": "projections.views",
    "RunfoldError": "schemas",
    "Settings": "settings",
    "Subscription": "subscription",
    "UnknownEventError": "producers.stopping",
}

if not TYPE_CHECKING:
    __getattr__ = lazy.exports(__name__, _HOMES)
