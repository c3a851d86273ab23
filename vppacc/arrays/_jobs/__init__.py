"""Whole jobs: a kernel over all the blocks of some arrays."""
