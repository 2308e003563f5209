"""Calls a workflow's handler inside a run that has cause to go on. docs/guides/resuming.md describes it."""
