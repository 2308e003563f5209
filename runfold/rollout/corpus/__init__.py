"""A frozen set of fixtures, on which bundles are tried. docs/corpus.md describes it."""

from runfold.rollout.corpus.fixtures import Fixture, FixtureKind
from runfold.rollout.corpus.loading import Corpus, CorpusError

__all__ = ["Corpus", "CorpusError", "Fixture", "FixtureKind"]
