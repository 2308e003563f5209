"""Moves a workflow between providers, one layer at a time, on evidence from the ledger. See docs/guides/rollout.md."""

from typing import TYPE_CHECKING

from runfold.rollout.bundles import Bundle
from runfold.rollout.corpus import Corpus
from runfold.rollout.manifest import Manifest
from runfold.rollout.routing.ranking import NoRouteError, route
from runfold.rollout.routing.router import Router
from runfold.rollout.stages.rollout import Rollout, Served, Session
from runfold.rollout.stages.state import BundleStoppedError, RolloutError, ScoreBar, Stage
from runfold.rollout.targets import Clients, Target
from runfold.util import lazy
from runfold.util.config_files import FileError

if TYPE_CHECKING:
    from runfold.rollout.evaluation import evaluate
    from runfold.rollout.evaluation.decisions import Decision, decide
    from runfold.rollout.verifying.verifier import verify
else:  # An application that is only served loads none of these.
    _HOMES = {"evaluate": "evaluation", "Decision": "evaluation.decisions", "decide": "evaluation.decisions"}
    __getattr__ = lazy.exports(__name__, _HOMES | {"verify": "verifying.verifier"})

__all__ = ["Clients", "Manifest", "NoRouteError", "Router", "Target", "route", "verify"]
__all__ += ["Bundle", "Corpus", "Decision", "FileError", "decide", "evaluate"]
__all__ += ["BundleStoppedError", "Rollout", "RolloutError", "ScoreBar", "Served", "Session", "Stage"]
