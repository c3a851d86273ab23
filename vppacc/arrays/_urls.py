"""Zarr stores that are given by their URL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def open_url(url: str, name: str | None, options: Mapping[str, Any] | None) -> Any:
    """The `zarr.Array` or the `zarr.Group` at the URL, or at `name` within it."""
    import obstore
    import zarr

    store = zarr.storage.ObjectStore(obstore.store.from_url(url, **options or {}), read_only=True)
    return zarr.open(store, path=name, mode="r")
