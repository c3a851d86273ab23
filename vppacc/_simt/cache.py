"""The folder in which each user's compiled kernels are kept.

Every file ends in a checksum of the rest. Loading a library that was cut short or overwritten
would crash the process, so a file whose checksum is wrong counts as missing.
"""

from __future__ import annotations

import os
from importlib.util import source_hash  # importing hashlib takes longer than a whole cache hit
from pathlib import Path

_CHECKSUM_BYTES = len(source_hash(b""))


def digest(*parts: bytes) -> str:
    """A short name for these contents."""
    return source_hash(b"\0".join(parts)).hex()


def path_of(name: str) -> Path:
    if chosen := os.environ.get("VPPACC_CACHE_DIR"):
        return Path(chosen, name).absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # A user without a home gets no cache, rather than code loaded from the working folder.
    return Path(caches if os.path.isabs(caches) else os.devnull, "vppacc", name)


def read(name: str) -> bytes | None:
    """What `write` stored under this name, or `None` if that is missing or damaged."""
    try:
        stored = path_of(name).read_bytes()
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return content if source_hash(content) == checksum else None


def write(name: str, content: bytes) -> None:
    """Store a file so that other processes see all of it or none, or raise `OSError`."""
    import tempfile  # slow, and not needed on a cache hit

    target = path_of(name)
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, name)
        draft.write_bytes(content + source_hash(content))  # a library may end in spare bytes
        draft.replace(target)
