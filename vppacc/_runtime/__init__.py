"""The pipeline: accelerators, their runs and iterations, and the threads that move them along."""
