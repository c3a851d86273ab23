"""Drop one value and keep the order, on any device: whole files, or arrays inside a `kernel`."""

from vppacc.filters.file_filter._accelerator import Counts, FileFilter, filter_files
from vppacc.filters.file_filter._compaction import filter_array

__all__ = ["Counts", "FileFilter", "filter_array", "filter_files"]
