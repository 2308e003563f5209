"""A run read back from the log: step by step, against its projection, beside another, or as a file."""
