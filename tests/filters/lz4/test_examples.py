"""examples/compression.py and examples/chain.py."""

import runpy
from itertools import pairwise

import numpy as np
import pytest

from tests.filters.lz4 import samples
from tests.filters.lz4.samples import KIB, STORED, header, pyarrow_decompress, word
from tests.support import ROOT, run_python
from vppacc._cli import main
from vppacc.filters import lz4

ITEMS = np.repeat(np.random.default_rng(0).integers(0, 4, 4000, np.int32), 25)


@pytest.fixture
def example(device, monkeypatch, tmp_path):
    monkeypatch.setenv("VPPACC_DEVICE", device)
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(ROOT / "examples" / name))


def run_chain(example, tmp_path, frames, **options):
    (tmp_path / "in.lz4").write_bytes(frames)
    with open("in.lz4", "rb") as source, open("out.lz4", "wb") as target:
        return example("chain.py")["chain"](source, target, **options)


def stored_frame(data):
    return header() + word(STORED | len(data)) + data + word(0)


def test_compression_syncs_each_chunk_at_its_size(example, tmp_path, capsys):
    data = samples.mixed(200 * KIB)
    (tmp_path / "a").write_bytes(data)
    compress = example("compression.py")["main"]
    compress.__globals__.update(CHUNK=30 * KIB, SLOT=31 * KIB, BATCH=120 * KIB)
    compress("a", "a.lz4")
    frame = (tmp_path / "a.lz4").read_bytes()
    assert pyarrow_decompress(frame) == data
    assert f"{len(data):,} bytes became {len(frame):,}" in capsys.readouterr().out


@pytest.mark.parametrize("depth", [1, None])
def test_chain_equals_the_three_commands(example, compressor, tmp_path, depth):
    frame = samples.converted(compressor, ITEMS.tobytes())
    unpack, keep, pack = run_chain(example, tmp_path, frame, depth=depth)
    assert main(["decompress", "in.lz4"]) == main(["filter", "in", "-o", "kept"]) == 0
    assert main(["compress", "kept"]) == 0
    ours, theirs = ((tmp_path / name).read_bytes() for name in ("out.lz4", "kept.lz4"))
    assert pyarrow_decompress(ours) == pyarrow_decompress(theirs) == ITEMS[ITEMS != 0].tobytes()

    crossed = [(each.bytes_to_device, each.bytes_to_host) for each in (unpack, keep, pack)]
    if compressor.device.kind != "cpu":
        blocks_in, blocks_out = len(frame) - 11, len(ours) - 11
        assert crossed == [(blocks_in, 0), (0, 0), (0, blocks_out)]


def test_chain_joins_items_that_batches_split(example, tmp_path):
    data = np.arange(-3, 40, dtype=np.int32).tobytes()
    cuts = [0, 1, 2, 2, 7, 13, 64, 67, len(data)]
    run_chain(example, tmp_path, b"".join(stored_frame(data[a:b]) for a, b in pairwise(cuts)))
    kept = np.frombuffer(pyarrow_decompress((tmp_path / "out.lz4").read_bytes()), np.int32)
    assert kept.tolist() == [number for number in range(-3, 40) if number]


@pytest.mark.parametrize(
    ("ending", "message"),
    [(stored_frame(b"odd"), "whole number"), (samples.frame_of(b"\x50"), "does not decode")],
    ids=["half an item", "a bad block"],
)
def test_a_failed_chain_leaves_no_whole_frame(example, tmp_path, ending, message):
    with pytest.raises(ValueError, match=message):
        run_chain(example, tmp_path, stored_frame(b"good") * 3 + ending, depth=1)
    with open("out.lz4", "rb") as output, pytest.raises(lz4.FrameError, match="cut short"):
        list(lz4.FrameReader(output))


def test_the_examples_run_as_programs(tmp_path):
    ITEMS.tofile(tmp_path / "a")
    for name, *files in ("compression.py", "a", "a.lz4"), ("chain.py", "a.lz4", "b.lz4"):
        run_python(ROOT / "examples" / name, *files, device="emu", stand_in=False, cwd=tmp_path)
    assert pyarrow_decompress((tmp_path / "b.lz4").read_bytes()) == ITEMS[ITEMS != 0].tobytes()
