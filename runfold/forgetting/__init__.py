"""Retention and deletion: what providers hold of a run, forgetting it everywhere, and pruning old runs."""

from runfold.forgetting.keeping import held_objects, prune
from runfold.forgetting.purging import forget, retry_deletions
from runfold.forgetting.views import Forgetting, HeldObject, Holding

__all__ = ["Forgetting", "HeldObject", "Holding", "forget", "held_objects", "prune", "retry_deletions"]
