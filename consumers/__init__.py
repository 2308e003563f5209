"""What reads the log: the dedupe, quarantine and fold pipeline, and the loops that run it."""
