"""Ready-made accelerators, written on the public API alone: `file_filter` and `lz4`."""
