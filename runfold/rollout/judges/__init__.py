"""Functions and models that score a run, or compare it with another. See docs/guides/judges.md."""
