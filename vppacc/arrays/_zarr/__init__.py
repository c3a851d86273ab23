"""Zarr: where the bytes of an array are, in a folder or behind a server."""
