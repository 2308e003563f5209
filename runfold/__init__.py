"""A run ledger for LLM workflows: a run reads completed only when the log proves it."""

import os
from typing import TYPE_CHECKING

from runfold.util import lazy

if os.path.isfile(os.path.join(os.path.dirname(__file__), "schemas")):
    raise ImportError(
        "This clone of runfold has plain files in place of its symbolic links, such as runfold/schemas. "
        "On Windows, turn on Developer Mode. Then run in the clone: git config core.symlinks true, and: "
        "git checkout -- runfold/consumers runfold/examples runfold/producers runfold/projections runfold/schemas"
    )

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.log.records import LogError
    from runfold.producers.context.carry import carry
    from runfold.producers.errors import UnknownEventError
    from runfold.projections.views.models import RunView
    from runfold.run import Run
    from runfold.runtime.live.subscription import RunSubscription
    from runfold.runtime.runtime import Remaining
    from runfold.runtime.subscription import Subscription
    from runfold.schemas import RunfoldError
    from runfold.settings import Settings
    from runfold.span import Span

__all__ = [
    "Ledger",
    "LogError",
    "Remaining",
    "Run",
    "RunSubscription",
    "RunView",
    "RunfoldError",
    "Settings",
    "Span",
    "Subscription",
    "UnknownEventError",
    "carry",
]

# Imported on first use, so that `runfold --help` and a subscriber's `runfold.schemas` stay light.
_HOMES = {
    "carry": "producers.context.carry",
    "Ledger": "ledger",
    "LogError": "log.records",
    "Remaining": "runtime.runtime",
    "Run": "run",
    "RunSubscription": "runtime.live.subscription",
    "RunView": "projections.views.models",
    "RunfoldError": "schemas",
    "Settings": "settings",
    "Span": "span",
    "Subscription": "runtime.subscription",
    "UnknownEventError": "producers.errors",
}

if not TYPE_CHECKING:
    __getattr__ = lazy.exports(__name__, _HOMES)
