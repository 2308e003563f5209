"""Each figure beside its baseline, interleaved in one run. docs/performance.md has the method and the results."""
