"""What it takes to write a stage, which is more than it takes to read one: levels, and blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vppacc.codecs.codec import Compressor, HostCodec, Unsupported
from vppacc.codecs.framings import plan
from vppacc.codecs.framings.plan import Blosc, Plan
from vppacc.codecs.shuffles import Shuffle
from vppacc.codecs.stages import BLOSC_CODECS, BLOSC_FORMATS, Kind, Stage

_LARGEST_CHUNK = 2000 << 20  # a little under what liblz4 takes
_CHECKSUM_BYTES = 4
_BLOSC_LEVELS, _BLOSC_DEFAULT_LEVEL = range(10), 5
_BLOSC_SHUFFLES = dict(zip(["noshuffle", "shuffle", "bitshuffle"], Shuffle, strict=True))
_BLOSC_CHOOSES_SHUFFLE = -1


class Recipe(NamedTuple):
    plan: Plan
    """After a codec, its sizes are only the most that there can be."""
    compressor: Compressor | None = None
    comes_shuffled: bool = False
    """A device has done the plan's shuffle."""

    @property
    def room(self) -> int:
        """The most bytes that the host writes for a chunk."""
        if self.plan.kind in (Kind.FLETCHER32, Kind.CRC32C):
            return self.plan.nbytes + _CHECKSUM_BYTES
        return self.plan.nbytes if self.plan.kind == Kind.SHUFFLE else self.plan.room

    def words(self) -> tuple[int, ...]:
        """As in apply.cpp. They hold an address, so they are good in this process only."""
        address, level, has_checksum, _ = self.compressor or Compressor(0, 0)
        return *self.plan.words(), address, level, has_checksum, self.comes_shuffled


def recipes_for(
    stages: Sequence[Stage], options: Sequence[Any], nbytes: int, item_size: int
) -> list[Recipe]:
    """Raises `Unsupported` and `vpp.CompileError`.

    Args:
        options: For each stage, Zarr's configuration or HDF5's values.
    """
    if not 0 < nbytes <= _LARGEST_CHUNK:
        raise Unsupported(f"Its chunks are empty, or have over {_LARGEST_CHUNK >> 20} MiB.")
    recipes: list[Recipe] = []
    for stage, its_options in zip(stages, options, strict=True):
        if stage.codec:
            recipes.append(_compressing(stage, stage.codec, its_options, nbytes, item_size))
        elif stage.kind != Kind.SHUFFLE:
            recipes.append(Recipe(Plan(stage.kind, nbytes, nbytes)))
        elif stage.item_size > 1:
            may_be_ragged = nbytes % stage.item_size or any(each.compressor for each in recipes)
            if may_be_ragged and isinstance(its_options, Mapping):
                raise Unsupported("Its shuffle may get part of an item, which numcodecs refuses.")
            whole = Plan(stage.kind, nbytes, nbytes, stage.item_size, Shuffle.BY_BYTES)
            recipes.append(Recipe(whole))
        if recipes:
            nbytes, item_size = recipes[-1].room, 1  # what a stage hands on has no items
    return recipes


def _compressing(
    stage: Stage, codec: HostCodec, options: Any, nbytes: int, item_size: int
) -> Recipe:
    if stage.kind == Kind.BLOSC:
        return _in_blosc(codec, _blosc_of(options, item_size), nbytes)
    if stage.kind == Kind.PLAIN_LZ4:
        return Recipe(plan.for_plain_lz4(nbytes, stage.block_size), codec.compressor())
    if stage.kind == Kind.BITSHUFFLE:
        if nbytes % stage.item_size or stage.block_size % (8 * stage.item_size):
            raise Unsupported("Bitshuffle takes only whole items, in blocks of a multiple of 8.")
        if stage.block_size > _LARGEST_CHUNK:
            raise Unsupported(f"Its blocks have over {_LARGEST_CHUNK >> 20} MiB.")
        blocks = plan.for_bitshuffle(nbytes, stage.item_size, stage.block_size)
        return Recipe(blocks, codec.compressor(first_signed(options[5:])))
    whole = Plan(stage.kind, nbytes, nbytes)
    if isinstance(options, Mapping):
        return Recipe(whole, codec.compressor(options.get("level"), bool(options.get("checksum"))))
    return Recipe(whole, codec.compressor(first_signed(options)))


def first_signed(values: Sequence[int]) -> int | None:
    """The first of a filter's values, if there is one. HDF5 keeps them all as uint32."""
    return (values[0] + (1 << 31)) % (1 << 32) - (1 << 31) if values else None


def _blosc_of(options: Any, item_size: int) -> Blosc:
    if isinstance(options, Mapping):
        name, level = options["cname"], options.get("clevel", _BLOSC_DEFAULT_LEVEL)
        shuffle, block_size = (
            options.get("shuffle", Shuffle.BY_BYTES),
            options.get("blocksize") or 0,
        )
        item_size = options.get("typesize") or item_size
    else:
        item_size, _, level, shuffle, number = options[2:7]
        name, block_size = BLOSC_CODECS[number], 0
    shuffle = _BLOSC_SHUFFLES.get(shuffle, shuffle)  # Zarr 3 has names for the numbers
    if shuffle == _BLOSC_CHOOSES_SHUFFLE:
        shuffle = Shuffle.BY_BITS if item_size == 1 else Shuffle.BY_BYTES
    if level not in _BLOSC_LEVELS or shuffle not in list(Shuffle) or item_size < 1:
        raise Unsupported(f"Its settings are not valid for Blosc ({options}).")
    return Blosc(name, int(level), Shuffle(shuffle), item_size, block_size)


def _in_blosc(codec: HostCodec, blosc: Blosc, nbytes: int) -> Recipe:
    if codec.name not in BLOSC_FORMATS:
        raise Unsupported(f"vppacc has no encoder for its compression (blosc {blosc.name}).")
    blocks = plan.for_blosc(nbytes, blosc, BLOSC_FORMATS[codec.name])
    if blocks.kind == Kind.STORED:
        return Recipe(blocks)
    return Recipe(blocks, codec.compressor_in_blosc(blosc.name, blosc.level))
