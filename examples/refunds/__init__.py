"""A refund workflow. README.md says how to run it."""
