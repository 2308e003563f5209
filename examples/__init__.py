"""Whole workflows to read and run. They install as runfold.examples."""
