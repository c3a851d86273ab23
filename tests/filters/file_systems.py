"""File systems that lack `O_TMPFILE` or hard links, as NFS and FAT do."""

import errno
import os

FILE_SYSTEMS = ["full", "no nameless files", "no hard links", "neither"]


def imitate(file_system, monkeypatch):
    real_open = os.open

    def refuse(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    def open_named(path, flags, *args, **options):
        nameless = flags & os.O_TMPFILE == os.O_TMPFILE
        return (refuse if nameless else real_open)(path, flags, *args, **options)

    if file_system in ("no nameless files", "neither"):
        monkeypatch.setattr(os, "open", open_named)
    if file_system in ("no hard links", "neither"):
        monkeypatch.setattr(os, "link", refuse)
