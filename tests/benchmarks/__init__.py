"""Ratios to peers, interleaved in one run. Run them with `python -m tests.benchmarks`."""
