"""Putting the result of `map_blocks` together from those of the blocks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp
from vppacc._threads.interrupts import keeping_interrupts
from vppacc.arrays._block import Block
from vppacc.arrays._selection import Shape
from vppacc.arrays._targets import Target
from vppacc.arrays._turns import Gate


class Assembly:
    def __init__(
        self, source_shape: Shape, cut_axes: list[int], target: Target, gate: Gate
    ) -> None:
        self.target = target
        self._cut_lengths = {axis: source_shape[axis] for axis in cut_axes}
        self._gate = gate
        self._kind: tuple[Shape, np.dtype[Any]] | None = None
        """The shape and the dtype of the whole, once the first result has shown them."""
        self._begun = self._written = 0

    def part_for(self, block: Block) -> Part:
        self._begun += 1
        return Part(self, block, self._begun - 1)

    def nbytes_of(self, block: Block) -> int | None:
        """The size of the block's result, if that is known by now."""
        if self._kind is None:
            return None
        shape, dtype = self._kind
        lengths = (
            block.shape[n] if n in self._cut_lengths else shape[n] for n in range(len(shape))
        )
        return math.prod(lengths) * dtype.itemsize

    def check(self, block: Block, result: Any) -> NDArray[Any]:
        if not isinstance(result, np.ndarray | np.generic) or result.dtype.hasobject:
            raise TypeError(
                f"The kernel returned a {type(result).__name__}. For map_blocks, return one array "
                "of numbers, without vpp.on_device."
            )
        for axis in self._cut_lengths:
            if result.shape[axis : axis + 1] != block.shape[axis : axis + 1]:
                raise ValueError(
                    f"The kernel made {result.shape} of a block of {block.shape}. Keep the length "
                    f"of axis {axis}, with any halo, since the array is cut along it. If the "
                    "kernel needs whole rows, pass a number of them as shape. For results of other "
                    "shapes, use acc.map(array.iter_blocks())."
                )
        shape = tuple(self._cut_lengths.get(*pair) for pair in enumerate(result.shape))
        self._kind = self._kind or (shape, result.dtype)
        if self._kind != (shape, result.dtype):
            raise ValueError(
                f"The result for {block.slices} is {result.shape} of {result.dtype}, but the first "
                f"was part of {self._kind[0]} of {self._kind[1]}. Return the same kind each time."
            )
        return np.asanyarray(result)

    def write(self, number: int, block: Block, result: NDArray[Any]) -> None:
        if number != self._written:  # an earlier block has failed, and the job is about to
            return
        assert self._kind
        place, inner = [slice(0, length) for length in self._kind[0]], [slice(None)] * result.ndim
        for axis in self._cut_lengths:
            place[axis], inner[axis] = block.slices[axis], block.inner[axis]
        with self._gate.passing():
            if not number:
                self.target.begin(*self._kind)
            self.target.write(tuple(place), result[tuple(inner) or ...])
        self._written += 1


class Part(vpp.Storable):
    """One block's result on its way. The caller gets this object back, and calls `finish`."""

    def __init__(self, assembly: Assembly, block: Block, number: int) -> None:
        self.block = block
        self._assembly = assembly
        self._number = number
        self._unwritten: list[NDArray[Any]] = []

    @property
    def nbytes(self) -> int | None:
        return self._assembly.nbytes_of(self.block)

    def store(self, data: Any) -> Part:
        self._unwritten.append(self._assembly.check(self.block, data))
        if not self._assembly.target.needs_callers_thread:
            self.finish()
        return self

    def finish(self) -> None:
        """Write it, unless that has been done."""
        if self._unwritten:
            with keeping_interrupts():
                self._assembly.write(self._number, self.block, self._unwritten.pop())
