"""Arrays in `.npy`, HDF5 and Zarr files, read block by block and decoded on the device."""

from vppacc.arrays._array import Array
from vppacc.arrays._array import open as open
from vppacc.arrays._block import Block
from vppacc.arrays._jobs.mapping import map_blocks
from vppacc.arrays._jobs.reducing import reduce
from vppacc.arrays._joining import concatenate, stack

# `open` is left out, or `import *` would hide the built-in.
__all__ = ["Array", "Block", "concatenate", "map_blocks", "reduce", "stack"]
