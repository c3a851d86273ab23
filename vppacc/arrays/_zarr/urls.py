"""Zarr stores that are given by their URL."""

from __future__ import annotations

import base64
import errno
import os
import posixpath
import weakref
from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

# obstore's own defaults keep trying a dead server for three minutes, and yet give up on a reply
# that has been arriving steadily for half a minute.
_CLIENT_OPTIONS = {"read_timeout": "15s", "timeout": "1h"}
_OF_ANY_STORE = {"client_options", "retry_config"}
_RETRY_CONFIG = {
    "backoff": {"max_backoff": timedelta(seconds=4)},
    "retry_timeout": timedelta(seconds=20),
}

_clients: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
"""With their settings. The arrays on one server share one, since each keeps its connections."""


def open_url(url: str, name: str | None, options: Mapping[str, Any] | None) -> Any:
    """The `zarr.Array` or the `zarr.Group` at the URL, or at `name` within it."""
    try:
        import zarr.api.asynchronous

        from vppacc.arrays._zarr.remote.by_obstore import ObstoreClient
    except ModuleNotFoundError as error:
        message = f"Reading a URL needs {error.name}. Run: pip install 'vppacc[remote]'"
        raise ModuleNotFoundError(message, name=error.name) from error
    from vppacc.arrays._zarr.remote.requests import result_of
    from vppacc.arrays._zarr.remote.through_zarr import RemoteStore

    root, path = _root_and_path(url, options)
    settings = _store_at(root, options or {}), dict(os.environ)  # obstore reads the environment
    client = next((each for each, its in _clients.copy().items() if its == settings), None)
    client = client or ObstoreClient(zarr.storage.ObjectStore(settings[0], read_only=True))
    _clients.setdefault(client, settings)
    place = client.name_of(path := posixpath.join(path, name or "").strip("/"))
    try:
        opener = zarr.api.asynchronous.open
        node = result_of(partial(opener, store=RemoteStore(client), path=path, mode="r"))
    except FileNotFoundError:
        cause = "There is no Zarr array or group. Give the URL of a folder with zarr.json, .zarray "
        raise OSError(errno.ENOENT, cause + "or .zgroup", place) from None
    except (KeyError, TypeError, ValueError) as error:
        cause = f"zarr cannot read the metadata there ({error}). Check the URL and the name."
        raise ValueError(f"{place}: {cause}") from None
    return zarr.Array(node) if isinstance(node, zarr.AsyncArray) else zarr.Group(node)


def _root_and_path(url: str, options: Mapping[str, Any] | None) -> tuple[str, str]:
    """The URL of the server or the bucket, and the rest. Some forms have the bucket in the path."""
    parts = _parts_of(url)
    is_plain_server = parts.scheme in ("http", "https") and not set(options or ()) - _OF_ANY_STORE
    if is_plain_server or parts.scheme in ("s3", "gs", "az"):
        return parts._replace(path="").geturl(), unquote(parts.path)
    return url, ""


def _store_at(url: str, given: Mapping[str, Any]) -> Any:
    import obstore

    parts, options = _parts_of(url), dict(given)
    client_options: dict[str, Any] = {"allow_http": parts.scheme != "https", **_CLIENT_OPTIONS}
    client_options |= options.pop("client_options", None) or {}
    retry_config = {**_RETRY_CONFIG, **(options.pop("retry_config", None) or {})}
    make: Any = obstore.store.from_url
    if parts.scheme in ("http", "https") and not options:
        # obstore would take some hosts for S3's or Azure's, drop the query, and seek credentials.
        make = obstore.store.HTTPStore.from_url
        if parts.username is not None:  # which obstore does not send
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            header = {"Authorization": f"Basic {base64.b64encode(login).decode()}"}
            client_options["default_headers"] = header | client_options.get("default_headers", {})
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    elif parts.password or parts.query:
        raise ValueError(
            "Only a plain HTTP store takes a password or a query in its URL. Give the credentials "
            "either there or in storage_options."
        )
    try:
        return make(url, client_options=client_options, retry_config=retry_config, **options)
    except Exception as error:
        cause = str(error).partition("\n")[0]
    for secret in sorted({url, *_texts_in(given)}, key=len, reverse=True):
        cause = cause.replace(secret, "...")
    raise ValueError(f"obstore refuses the URL or its storage_options. Correct them: {cause}")


def _parts_of(url: str) -> SplitResult:
    """The URL is not shown, since there is no telling which part of a malformed one is secret."""
    try:
        if (parts := urlsplit(url)).port != 0:
            return parts
    except ValueError:
        pass
    raise ValueError("The URL's host or port is malformed. Percent-encode any password in it.")


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for each in value.values():
            yield from _texts_in(each)
    elif isinstance(value, str) and value:
        yield value
