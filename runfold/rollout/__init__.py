"""Moves a workflow between providers, one layer at a time, on evidence from the ledger. See docs/guides/rollout.md."""

from typing import TYPE_CHECKING

from runfold.util import lazy
from runfold.util.config_files import FileError

if TYPE_CHECKING:
    from runfold.rollout.bundles import Bundle
    from runfold.rollout.corpus import Corpus
    from runfold.rollout.evaluation import evaluate
    from runfold.rollout.evaluation.decisions import Decision, decide
    from runfold.rollout.manifest import Manifest
    from runfold.rollout.routing import NoRouteError, Router, route
    from runfold.rollout.stages.application import Served, Session
    from runfold.rollout.stages.rollout import Rollout
    from runfold.rollout.stages.state import BundleStoppedError, RolloutError, ScoreBar, Stage
    from runfold.rollout.targets import Clients, Target
    from runfold.rollout.verifying import verify

__all__ = [
    "Bundle",
    "BundleStoppedError",
    "Clients",
    "Corpus",
    "Decision",
    "FileError",
    "Manifest",
    "NoRouteError",
    "Rollout",
    "RolloutError",
    "Router",
    "ScoreBar",
    "Served",
    "Session",
    "Stage",
    "Target",
    "decide",
    "evaluate",
    "route",
    "verify",
]

# Imported on first use, so that each command loads only its own part.
_MODULES = {
    "Bundle": "bundles",
    "BundleStoppedError": "stages.state",
    "Clients": "targets",
    "Corpus": "corpus",
    "Decision": "evaluation.decisions",
    "Manifest": "manifest",
    "NoRouteError": "routing",
    "Rollout": "stages.rollout",
    "RolloutError": "stages.state",
    "Router": "routing",
    "ScoreBar": "stages.state",
    "Served": "stages.application",
    "Session": "stages.application",
    "Stage": "stages.state",
    "Target": "targets",
    "decide": "evaluation.decisions",
    "evaluate": "evaluation",
    "route": "routing",
    "verify": "verifying",
}

if not TYPE_CHECKING:
    __getattr__ = lazy.exports(__name__, _MODULES)
