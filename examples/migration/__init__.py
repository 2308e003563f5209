"""The refunds workflow moves to another provider. README.md says how to run it."""
