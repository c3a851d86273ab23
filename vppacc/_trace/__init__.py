"""Timelines of what accelerators do: as trace JSON, as a picture, and as NVTX ranges."""
