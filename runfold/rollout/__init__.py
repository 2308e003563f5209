"""Moves a workflow between providers, one layer at a time, on evidence from the ledger. See docs/guides/rollout.md."""

from typing import TYPE_CHECKING

from runfold.util import lazy
from runfold.util.config_files import FileError as FileError

if TYPE_CHECKING:
    from runfold.rollout.bundles import Bundle as Bundle
    from runfold.rollout.corpus import Corpus as Corpus
    from runfold.rollout.evaluation import evaluate as evaluate
    from runfold.rollout.evaluation.decisions import Decision as Decision
    from runfold.rollout.evaluation.decisions import decide as decide
    from runfold.rollout.manifest import Manifest as Manifest
    from runfold.rollout.routing.ranking import NoRouteError as NoRouteError
    from runfold.rollout.routing.ranking import route as route
    from runfold.rollout.routing.router import Router as Router
    from runfold.rollout.stages.rollout import Rollout as Rollout
    from runfold.rollout.stages.rollout import Served as Served
    from runfold.rollout.stages.rollout import Session as Session
    from runfold.rollout.stages.state import BundleStoppedError as BundleStoppedError
    from runfold.rollout.stages.state import RolloutError as RolloutError
    from runfold.rollout.stages.state import ScoreBar as ScoreBar
    from runfold.rollout.stages.state import Stage as Stage
    from runfold.rollout.targets import Clients as Clients
    from runfold.rollout.targets import Target as Target
    from runfold.rollout.verifying.verifier import verify as verify
else:  # Imported on first use, so that each command loads only its own part.
    _NAMES = {
        "bundles": ["Bundle"],
        "corpus": ["Corpus"],
        "evaluation": ["evaluate"],
        "evaluation.decisions": ["Decision", "decide"],
        "manifest": ["Manifest"],
        "routing.ranking": ["NoRouteError", "route"],
        "routing.router": ["Router"],
        "stages.rollout": ["Rollout", "Served", "Session"],
        "stages.state": ["BundleStoppedError", "RolloutError", "ScoreBar", "Stage"],
        "targets": ["Clients", "Target"],
        "verifying.verifier": ["verify"],
    }
    _MODULES = {name: module for module, names in _NAMES.items() for name in names}
    __all__, __getattr__ = ["FileError", *_MODULES], lazy.exports(__name__, _MODULES)
