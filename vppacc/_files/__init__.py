"""A run's files: opening them within bounds, and reading and writing ranges of them."""
