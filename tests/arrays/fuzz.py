"""Seeded damage to chunks, which test_damage.py decodes under AddressSanitizer.

Blocks are loaded and unpacked outside a run, so that every array is an allocation of its exact
size. `python -m tests.arrays.fuzz 2000` tries more mutations of each chunk.
"""

import collections
import itertools
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np

from tests.arrays import kit
from vppacc import arrays
from vppacc.codecs.zstd import ZSTD

MUTATIONS = int(sys.argv[1]) if sys.argv[1:] else 40
# The first chunk is whole, and the second lies at the edge. Neither is a multiple of 8 items.
SHAPE, CHUNKS = (60, 41), (35, 41)
INDICES = [np.s_[:35], np.s_[:], np.s_[30:], [34, 0, 59], np.s_[20:40, ::-3], (34, 40)]
# With a shuffle alone, HDF5 reads the edge chunks itself, and does not stay in bounds.
CODECS = [name for name in kit.HDF5_ON_DEVICE + kit.HDF5_ON_HOST if name != "a shuffle alone"]
WORDS = [0, 1, 7, 255, 4096, 2**31 - 1, 2**31, 2**32 - 1]


def unpacked(kind, block):
    def allocate(nbytes):
        assert nbytes < 1 << 20, "a size from the damaged chunk was trusted"
        return SimpleNamespace(array=np.empty(nbytes, np.uint8))

    block.note_destination([SimpleNamespace(kind=kind)], None)
    block.load(memory := np.empty(block.nbytes, np.uint8))
    acc = SimpleNamespace(xp=np, device=SimpleNamespace(kind=kind, allocate=allocate))
    return block.unpack(memory, acc)


def harmed(chunk, rng):
    chunk = bytearray(chunk)
    for _ in range(rng.integers(1, 3)):
        at = rng.integers(min(len(chunk), rng.choice([16, 40, len(chunk)])))
        if rng.random() < 0.5:
            chunk[at] = rng.choice([0, 15, 255, chunk[at] ^ 1 << rng.integers(8)])
        else:
            word = int(rng.choice([*WORDS, len(chunk) - rng.integers(8), rng.integers(2000)]))
            chunk[at & ~3 : at + 4 & ~3] = word.to_bytes(4, rng.choice(["little", "big"]))
    return bytes(chunk[: rng.choice([len(chunk)] * 4 + [rng.integers(len(chunk)) + 1])])


def fuzz(path, codec, dtype, verdicts):
    items, rng = kit.values(SHAPE, dtype, noise=0.1), np.random.default_rng(0)
    kit.write_hdf5(path, items, CHUNKS, codec).file.close()
    with h5py.File(path, "r+") as file:
        dataset = file["data"]
        array, (_, sound) = arrays.open(dataset), dataset.id.read_direct_chunk((0, 0))
        for kind, index in itertools.product(["cpu", "emu"], INDICES):
            kit.assert_same(unpacked(kind, array[index]), items[index])
        for index in itertools.islice(itertools.cycle(INDICES), MUTATIONS):
            dataset.id.write_direct_chunk((0, 0), harmed(sound, rng))
            for kind in "cpu", "emu":
                try:
                    assert unpacked(kind, array[index]).shape == items[index].shape
                    verdicts["decoded"] += 1
                except ValueError as error:
                    assert str(error).startswith(f"{path}: chunk (0, 0) of /data "), error
                    verdicts["by a decoder" if "a block" in str(error) else "by its header"] += 1


ZSTD.fewest_streams = lambda nbytes: 1  # so that these small arrays reach its kernels too
verdicts = collections.Counter()
with tempfile.TemporaryDirectory() as folder:
    for codec, dtype in itertools.product(CODECS, ["<u4", ">u2"]):
        fuzz(Path(folder, "a.h5"), codec, dtype, verdicts)
assert len(verdicts) == 3 and min(verdicts.values()) > verdicts.total() / 10, verdicts
print(dict(verdicts), file=sys.stderr)
print("in bounds")
