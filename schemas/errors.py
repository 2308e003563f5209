"""The root of every error that runfold raises on purpose."""


class RunfoldError(Exception):
    """Its message names the cause and, where there is one, the remedy."""
