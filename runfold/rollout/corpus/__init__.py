"""A frozen set of fixtures, on which bundles are tried. docs/corpus.md describes it."""

import importlib
from typing import TYPE_CHECKING, Any

from runfold.rollout.corpus.fixtures import Fixture, FixtureKind
from runfold.rollout.corpus.loading import Corpus, CorpusError
from runfold.rollout.corpus.starting import write_starter

if TYPE_CHECKING:
    from runfold.rollout.corpus.scripted import Behaviour, ScriptedClients, scripted_model

__all__ = [
    "Behaviour",
    "Corpus",
    "CorpusError",
    "Fixture",
    "FixtureKind",
    "ScriptedClients",
    "scripted_model",
    "write_starter",
]


def __getattr__(name: str) -> Any:
    """An application loads a corpus for its version alone, and needs no scripted provider."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.scripted"), name)
