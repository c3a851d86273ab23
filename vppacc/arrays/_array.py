"""`open`, and the `Array` that it gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc._files import routes
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._block import Block, blocks_of
from vppacc.arrays._changes import Watch
from vppacc.arrays._composed.views import ViewSource
from vppacc.arrays._opening import require_sense, source_for
from vppacc.arrays._selection import Shape, select
from vppacc.arrays._source import Route, Source
from vppacc.arrays._tiles.layout import layout_of
from vppacc.arrays._tiles.tiling import Halo, TileShape, Tiling


class Array:
    """An array in a file, whose parts are read only when they are given to an accelerator.

    `arrays.open` makes one. It holds nothing open of its own, so it needs no closing. `len` gives
    its number of rows, and indexing it gives a `Block`.

    Example:
        >>> array = arrays.open(np.arange(12).reshape(4, 3))
        >>> acc.submit(array[0]).result().tolist()
        [1, 2]
        >>> [block.shape for block in array.iter_blocks(3)]
        [(3, 3), (1, 3)]
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._watch: Watch | None = None
        """Over the blocks from indexing. Nothing says where their job ends, but its failure."""

    @property
    def shape(self) -> Shape:
        """Its shape when it was opened."""
        return self._source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of its blocks, which has the machine's byte order whatever the file has."""
        return self._source.dtype

    @property
    def chunks(self) -> Shape | None:
        """The shape of the chunks that it is stored in, or that Dask cuts it into; or `None`."""
        return self._source.chunks

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of its attributes, without those of a packing that has been decoded."""
        return dict(self._source.attrs)

    @property
    def dims(self) -> tuple[str | None, ...] | None:
        """The names of its axes, with `None` for one that has none; or `None` if none has."""
        return self._source.dims

    @property
    def route(self) -> Route:
        """Who decodes its chunks: the `"device"`, vppacc on the `"host"`, or its own `"library"`.

        It is `"direct"` for items that lie in a file as they do in memory.
        """
        return self._source.route

    @property
    def decoded_on_device(self) -> bool:
        """Whether a GPU gets the compressed bytes of its default blocks, and decodes them."""
        return self.route == "device"

    @property
    def why_not_on_device(self) -> str | None:
        """Sentences that say why not, and which route it takes instead; or `None`."""
        return None if self.decoded_on_device else self._source.route_in_words

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An array with no axes has no length.")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Block:
        """A block that becomes what NumPy's indexing would give.

        Args:
            index: Integers, slices, `...` and `None`. The first may be a list of rows instead, in
                any order, or a bool for each row.

        Raises:
            IndexError: The index is of another kind, or lies outside the array.
        """
        if self._watch is None or self._watch.has_failed:
            self._watch = Watch(self._source, reads_all=False)
        return Block(self._source, self._watch, select(self.shape, index))

    def iter_blocks(self, shape: TileShape = None, *, halo: Halo = 0) -> Iterator[Block]:
        """Blocks that cover the array once, lazily, in C order or in bands.

        Blocks that would read the same chunks share them in a cache, if they are submitted in this
        order. Only tiles with a halo whose layer does not fit in that cache come in bands.

        Args:
            shape: A number of rows, or a tuple for tiles. An axis that the tuple leaves out, or has
                `None` for, is not cut. The default is about 31 MiB of whole rows, in whole chunks
                if a row of those has at most 64 MiB. If that row, or such a block with its halo,
                has over 256 MiB, the default is tiles of whole chunks. So it is from 64 MiB on, if
                a halo on every side would make up much of the rows.
            halo: How many items to widen each block by on both sides, where the array goes on: one
                number, or one for each axis. Edges are not padded.

        Raises:
            TypeError: A size is not a whole number.
            ValueError: A size is too small, or there are too many of them.
        """
        return blocks_of(self._source, Tiling(layout_of(self._source), shape, halo))

    def __repr__(self) -> str:
        return f"<Array {self.shape} of {self.dtype}. {self._source.route_in_words}>"


def open(
    source: Any,
    name: str | None = None,
    *,
    decode: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    mode: vpp.FileMode = vpp.h2c,
) -> Array:
    """Open an array. Only its metadata is read.

    A path or a URL gives the values that xarray would, with times as numbers: `scale_factor`,
    `add_offset`, `_FillValue`, `missing_value` and `_Unsigned` are applied, on the device. An
    object gives what its own library does, but a `netCDF4.Variable` has NaN for its masked items.

    Args:
        source: A path to a `.npy`, HDF5 or netCDF-4 file, which is told by its content; a path or
            a URL of a Zarr store; or an `h5py.Dataset`, a `zarr.Array`, or anything else with
            `shape`, `dtype` and slicing. Keep an object's file open until its blocks are read. A
            `Block` gives a lazy view of what it selects, on the route of its array.
        name: The array within the file or the store, such as `"entry/data/data"`. It may be left
            out, or name a group, where there is only one array besides its coordinates.
        decode: `False` gives the stored values of a path, a URL or a `netCDF4.Variable`. The
            objects of h5py and zarr give those anyway.
        storage_options: For a URL, the options of its store in obstore.
        mode: `vpp.h2c` reads through the page cache. `vpp.p2p` bypasses that where the storage
            allows it, unless the array is read by its own library. An `Array` keeps its mode.

    Raises:
        ImportError: The format needs an extra that is not installed.
        OSError: The path, or the file that a link in it leads to, cannot be read.
        TypeError: `source` is none of those, is masked, or holds Python objects; an argument does
            not apply to it; or `mode` is no file mode.
        ValueError: The file is of another format, cut short or damaged; or `name` does not pick
            one array, and then the message lists them.

    Example:
        >>> array = arrays.open(np.zeros((4, 3), ">f4"))
        >>> len(array), array.dtype, array.decoded_on_device
        (4, dtype('float32'), False)
    """
    if not isinstance(mode, vpp.FileMode):
        raise TypeError(f"{mode!r} is no file mode. Use vpp.h2c or vpp.p2p.")
    require_sense(source, name, storage_options)
    if isinstance(source, Array | Block) and not decode:
        raise TypeError("The array is open already. Pass decode=False where it is opened.")
    if isinstance(source, Array):
        return source
    routing = routes.Routing(routes.Route.direct) if mode is vpp.p2p else routes.PLAIN
    with keeping_interrupts():
        if isinstance(source, Block):
            return Array(ViewSource(source._source, source._selection))
        return Array(source_for(source, name, decode, storage_options, routing))
