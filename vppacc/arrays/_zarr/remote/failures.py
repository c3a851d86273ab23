"""Errors that name an object, and no credential.

A library's message may hold the whole URL, the server's echo of a key, or whatever a provider of
credentials raised. So it is only searched for what we know, and none of its text is passed on.
"""

from __future__ import annotations

import errno
import re

_STATUS = re.compile(r"status code: (\d{3})")
_CAUSES = {
    "/api/token|/computeMetadata/|/metadata/identity/": (
        errno.EACCES,
        "No credentials were found. Give some, or skip_signature=True for public data",
    ),
    "configured region": (errno.EIO, "The bucket is in another region. Give its region"),
    "Timeout|timed out": (errno.ETIMEDOUT, "The server did not answer in time. Try again later"),
    "[Cc]ertificate": (errno.EIO, "The server's certificate is not trusted. Check the address"),
    "Connect(ionRefused|or|ionError)|kind: Connect": (
        errno.ECONNREFUSED,
        "The server cannot be reached. Check the address and the network",
    ),
    "Content-Length Header": (errno.EIO, "The server does not say how long its replies are"),
    "Interrupted|Incomplete|Payload|Disconnected|ConnectionReset": (
        errno.EIO,
        "The server's reply was cut short. Try again later",
    ),
}


class RangesIgnored(Exception):
    """The server sends whole objects, whichever part it is asked for."""


class Replaced(Exception):
    """The object is no longer the one that an earlier reply came from, which gave its ranges."""


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=//)[^/?#]*@|[?#].*", "", url)


def status_of(error: Exception) -> int | None:
    """That of the HTTP reply behind an error of aiohttp, gcsfs, obstore or s3fs."""
    if isinstance(response := getattr(error.__cause__, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
    for name in "status", "code":
        if isinstance(status := getattr(error, name, None), int):
            return status
    return int(found[1]) if (found := _STATUS.search(str(error))) else None


def failure_of(error: Exception, name: str) -> OSError:
    """Raise it outside the `except` block, or Python would chain the library's error to it."""
    status, text = status_of(error), f"{type(error).__name__} {error}"
    if status in (401, 403) or isinstance(error, PermissionError):
        cause = f"The server refused access ({status or 403}). Check the credentials"
        return OSError(errno.EACCES, cause, name)
    for pattern, (number, cause) in _CAUSES.items():
        if not status and re.search(pattern, text):
            return OSError(number, cause, name)
    cause = f"The server answered {status}" if status else f"It failed with {type(error).__name__}"
    return OSError(errno.EIO, f"{cause}. Check the store's options, or try again later", name)


def wrong_reply(name: str) -> OSError:
    return OSError(errno.EIO, "The server sent other bytes than it was asked for", name)
