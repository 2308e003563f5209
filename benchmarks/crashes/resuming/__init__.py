"""Trials in which two resuming processes finish every run, and nobody resumes one by hand."""
