"""Following a name through an HDF5 file and its links, and listing the arrays under it."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
from collections.abc import Generator
from typing import Any, NamedTuple

import h5py

from vppacc._files.inspecting import absolute
from vppacc._files.routes import Routing
from vppacc._files.versions import KnownFile
from vppacc.arrays._hdf5.files import first_opened
from vppacc.arrays._hdf5.metadata import RENAMED, attrs_of, is_only_a_dimension
from vppacc.arrays._members import Member

_MOST_LINKS = 16  # as in HDF5


class Node(NamedTuple):
    item: Any
    """A group or a dataset, by its name in its own file. It is `None` if there is no such thing."""
    files: tuple[KnownFile, ...]
    """Those that led to it, and last its own."""


def root_of(path: str, routing: Routing, files: contextlib.ExitStack) -> Node:
    file, known = files.enter_context(first_opened(path, routing))
    return Node(file, (known,))


def follow(node: Node, name: str, files: contextlib.ExitStack, links: int = 0) -> Node:
    """HDF5 would do this too, but says neither which file is missing nor what is wrong with one.

    Args:
        files: It closes those that are opened on the way.
    """
    if links > _MOST_LINKS:
        raise ValueError(f"{node.files[-1].name}: its links to {name!r} go in a circle. Mend them.")
    if name.startswith("/"):
        node = node._replace(item=node.item.file)
    for part in name.split("/"):
        if part not in ("", "."):
            node = _step(node, part, files, links)
    return node


def _step(node: Node, key: str, files: contextlib.ExitStack, links: int) -> Node:
    group, known = node.item, node.files[-1]
    if not isinstance(group, h5py.Group):
        return node._replace(item=None)
    key = RENAMED + key if RENAMED + key in group else key
    if isinstance(link := group.get(key, getlink=True), h5py.HardLink | None):
        return node._replace(item=link and group[key])
    if isinstance(link, h5py.SoftLink):
        return follow(node, link.path, files, links + 1)
    name = posixpath.join(group.name, key)
    target = target_of(link.filename, known.name, name, os.environ.get("HDF5_EXT_PREFIX", ""))
    root = root_of(target, known.routing, files)
    found = follow(Node(root.item, node.files + root.files), link.path, files, links + 1)
    if found.item is None:
        raise ValueError(
            f"{root.files[0].name}: it has no {link.path!r}, to which {name!r} in {known.name} is "
            "a link. Put the right file there."
        )
    return found


def target_of(path: str, holder: str, name: str, prefix: str) -> str:
    """The file that HDF5 would take. If an absolute path fails, it goes by its last part.

    Args:
        path: As the link or the virtual dataset `name`, in `holder`, has it.
        prefix: Folders to try first, with colons between them.
    """
    folder, real_folder = map(os.path.dirname, (absolute(holder), os.path.realpath(holder)))
    prefixes = prefix.replace("${ORIGIN}", folder).split(":")
    first, rest = ([path], os.path.basename(path)) if os.path.isabs(path) else ([], path)
    folders = [*filter(None, prefixes), folder, "", real_folder]
    others = (os.path.join(each, rest) for each in folders)
    if found := next(filter(os.path.isfile, [*first, *others]), None):
        return found
    cause = f"{name!r} in {holder} leads to a file that is missing. Put it there"
    raise FileNotFoundError(errno.ENOENT, cause, os.path.join(folder, path))


def is_array(item: Any) -> bool:
    has_shape = isinstance(item, h5py.Dataset) and item.shape is not None
    return has_shape and not is_only_a_dimension(item)


def members_of(node: Node, prefix: str, seen: set[object] | None = None) -> Generator[Member]:
    """Each array once, by the first name that leads to it."""
    seen = {_identity_of(node)} if seen is None else seen
    for key in list(node.item):
        if not isinstance(key, str) or RENAMED + key in node.item:  # no name would lead to it
            continue
        name = posixpath.join(prefix, key.removeprefix(RENAMED))
        with contextlib.ExitStack() as files:
            try:
                found = follow(node, key, files)
            except (KeyError, OSError, RuntimeError, ValueError) as error:
                is_missing = isinstance(error, FileNotFoundError)
                yield Member(name, "(its file is missing)" if is_missing else "(unreadable)")
                continue
            if (item := found.item) is None or (identity := _identity_of(found)) in seen:
                continue
            seen.add(identity)
            if isinstance(item, h5py.Group):
                yield from members_of(found, name, seen)
            elif is_array(item) and not item.dtype.hasobject:
                yield Member(name, item.shape, attrs_of(item), item.is_scale)


def _identity_of(node: Node) -> object:
    return node.files[-1].version.inode, h5py.h5g.get_objinfo(node.item.id).objno
