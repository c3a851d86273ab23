"""Making a source of an HDF5 dataset, be it the caller's object or a name in a file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

import h5py

from vppacc._files.routes import Routing
from vppacc.arrays import _h5py_lock
from vppacc.arrays._composed.mosaic import MosaicSource, Part
from vppacc.arrays._handle import Handle
from vppacc.arrays._hdf5.dataset import Hdf5Source
from vppacc.arrays._hdf5.files import PathHandle
from vppacc.arrays._hdf5.links import Node, follow, is_array, members_of, root_of
from vppacc.arrays._hdf5.metadata import attrs_of, dims_of, fill_of, full_shape, scales_of
from vppacc.arrays._hdf5.virtual import virtual_source
from vppacc.arrays._members import no_such_array, only_array
from vppacc.arrays._places import HDF5, Place
from vppacc.arrays._source import Source


def source_of_dataset(dataset: h5py.Dataset, routing: Routing) -> Source:
    """What h5py gives."""
    with _h5py_lock.held():
        if not dataset.id.valid or dataset.shape is None:
            raise ValueError("The dataset has no shape, or its file is closed.")
        source = _source_of(Handle(dataset), routing)
        source.attrs, source.dims = attrs_of(dataset), dims_of(dataset, scales_of(dataset))
        return source


def source_in_file(path: str, name: str, routing: Routing) -> Source:
    """What h5py would give, with no attributes. It keeps nothing open."""
    with _found(path, name, routing, may_choose=False) as node:
        return _source_at(node)


def variable_in_file(path: str, name: str, routing: Routing) -> Source:
    """What xarray would give before it decodes. It keeps nothing open."""
    with _found(path, name, routing, may_choose=True) as node:
        source, dataset, scales = _source_at(node), node.item, scales_of(node.item)
        if (shape := full_shape(dataset, scales)) != dataset.shape:
            parts = [Part(source, tuple(map(range, source.shape)))]
            source = MosaicSource(
                shape + dataset.dtype.shape, source.dtype, parts, fill_of(dataset)
            )
        source.attrs, source.dims = attrs_of(dataset), dims_of(dataset, scales)
        return source


def _source_of(handle: Handle, routing: Routing) -> Source:
    """Every dataset comes this way, during a turn of its handle."""
    source = Hdf5Source(handle, routing)
    if not handle.array.is_virtual:
        return source
    return virtual_source(source, partial(source_in_file, routing=routing))


def _source_at(node: Node) -> Source:
    *linking, file = node.files
    handle = PathHandle(node.item, file)
    # No item lies in a master file, but a result must not take its place either.
    behind = (*handle.whereabouts.behind, *(Place(each.version.inode, HDF5) for each in linking))
    handle.whereabouts = handle.whereabouts._replace(behind=behind)
    with handle.turn(node.item):
        return _source_of(handle, file.routing)


@contextlib.contextmanager
def _found(path: str, name: str, routing: Routing, may_choose: bool) -> Iterator[Node]:
    with contextlib.ExitStack() as files:
        root = root_of(path, routing, files)
        node = follow(root, name, files)
        if may_choose and isinstance(node.item, h5py.Group):
            with contextlib.closing(members_of(node, name)) as members:
                name = only_array(path, members)
            node = follow(root, name, files)
        if not is_array(node.item):
            with contextlib.closing(members_of(root, "")) as members:
                raise no_such_array(path, name, members)
        yield node
