"""Moving a workflow between providers, one layer at a time, on evidence from the ledger. See docs/rollout.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runfold.rollout.corpus import Corpus
    from runfold.rollout.files import FileError
    from runfold.rollout.manifest import Manifest
    from runfold.rollout.routing import NoRouteError, Router, route
    from runfold.rollout.targets import Clients, Target
    from runfold.rollout.verifying import verify

__all__ = [
    "Clients",
    "Corpus",
    "FileError",
    "Manifest",
    "NoRouteError",
    "Router",
    "Target",
    "route",
    "verify",
]

# Imported on first use, so that each command loads only its own part.
_HOMES = {
    "Clients": "targets",
    "Corpus": "corpus",
    "FileError": "files",
    "Manifest": "manifest",
    "NoRouteError": "routing",
    "Router": "routing",
    "Target": "targets",
    "route": "routing",
    "verify": "verifying",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'runfold.rollout' has no attribute {name!r}")
        return getattr(import_module(f"runfold.rollout.{_HOMES[name]}"), name)
