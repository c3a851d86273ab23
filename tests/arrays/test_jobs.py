"""`map_blocks` with several sources and outs, `zoom`, `drop_axis` and `with_position`."""

import os
import threading
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.kit import Call
from tests.arrays.test_tile_cache import Counted
from vppacc import arrays
from vppacc.arrays._tiles import defaults

ITEMS = kit.values((12, 10, 6), "i4", noise=0)
ZOOMS = [Fraction(1), Fraction(1, 2), Fraction(1, 3), Fraction(2), Fraction(3, 2)]


def same(block):
    return block


def halved(block):
    return block[tuple(slice(None, None, 2) for _ in block.shape)]


def model(first, second, *, reach, zooms, dropped, rounds_up, position):
    """It uses all that a job offers, and treats the array's edges unlike its middle."""
    total = first * 3 + second
    for axis, (width, place) in enumerate(zip(reach, position, strict=True)):
        items = total.swapaxes(0, axis)
        spread = items + kit.library_of(items).arange(place.start, place.stop, dtype="i4").reshape(
            -1, *[1] * (items.ndim - 1)
        )
        if 0 < width < len(items):
            spread[width:] += items[:-width]
            spread[:-width] -= 2 * items[width:]
        total = spread.swapaxes(0, axis)
    for axis, zoom in enumerate(zooms):
        if axis not in dropped and zoom != 1:
            items = total.swapaxes(0, axis).repeat(zoom.numerator, axis=0)
            end = len(items) if rounds_up else len(items) - len(items) % zoom.denominator
            total = items[: end : zoom.denominator].swapaxes(0, axis)
    total = total.sum(axis=dropped, dtype="i4") if dropped else total
    return total, total > 9


@st.composite
def jobs(draw, ranks):
    shape = draw(st.lists(st.integers(1, 13), min_size=ranks[0], max_size=ranks[1]))

    def for_axes(strategy):
        return tuple(draw(strategy) for _ in shape)

    zooms, lengths = for_axes(st.sampled_from(ZOOMS)), st.integers(2, 7)
    tile = tuple(n * zoom.denominator for n, zoom in zip(for_axes(lengths), zooms, strict=True))
    other = [length if draw(st.booleans()) else 1 for length in shape]
    return {
        "shapes": (tuple(shape), tuple(other[draw(st.integers(0, len(shape))) :])),
        "chunks": for_axes(lengths),
        "out_chunks": for_axes(lengths),
        "tile": draw(st.sampled_from([tile, tile, tile[0], None])),
        "reach": for_axes(st.integers(0, 2)),
        "zooms": zooms,
        "dropped": tuple(axis for axis in range(len(shape)) if draw(st.integers(0, 3)) == 0),
        "rounds_up": draw(st.booleans()),
        "outs": [draw(st.sampled_from(["path", "npy", "numpy", "zarr", "shards", "hdf5"]))] * 2,
    }


def make_out(kind, folder, expected, chunks):
    """Something to write, and what reads it."""
    zarr, (h5py, plugin) = pytest.importorskip("zarr"), kit.need_hdf5()
    path, shape, dtype = folder / f"{expected.dtype}.zarr", expected.shape, expected.dtype
    if kind == "path":
        return path, lambda: zarr.open_array(path)[...]
    if kind == "npy":
        return path.with_suffix(".npy"), lambda: np.load(path.with_suffix(".npy"))
    out = np.zeros(shape, dtype)
    if kind == "hdf5" and expected.size and shape:
        file = h5py.File(path.with_suffix(".h5"), "w")
        options = {"chunks": chunks, "maxshape": (None,) * len(shape), **plugin.Bitshuffle()}
        out = file.create_dataset("data", shape, dtype, **options)
    elif kind != "numpy" and expected.size and shape:
        shards = tuple(2 * size for size in chunks) if kind == "shards" else None
        out = kit.write_zarr(path, out, chunks, part=np.s_[:0], shards=shards)
    return out, lambda: out[...]


def check(run, folder, job):
    first, second = (kit.values(shape, "i4", n, noise=0) for n, shape in enumerate(job["shapes"]))
    options = {name: job[name] for name in ("reach", "zooms", "dropped", "rounds_up")}
    whole = tuple(slice(0, length) for length in first.shape)
    expected = [*map(np.asarray, model(first, second, position=whole, **options))]
    chunks = job["out_chunks"][: expected[0].ndim]
    made = [make_out(*each, chunks) for each in zip(job["outs"], [folder] * 2, expected)]  # noqa: B905
    outs, readers = zip(*made, strict=True)
    run(
        lambda *blocks, position: model(*blocks, position=position, **options),
        (Counted(first, job["chunks"]), second),
        outs,
        job["tile"],
        halo=job["reach"],
        zoom=[float(zoom) for zoom in job["zooms"]],
        drop_axis=job["dropped"],
        with_position=True,
    )
    for read, wanted in zip(readers, expected, strict=True):
        kit.assert_same(np.asarray(read()), wanted)


@settings(max_examples=120)
@given(jobs(ranks=(1, 3)))
def test_any_job_gives_what_its_function_would_on_the_whole(on_cpu, tmp_path_factory, job):
    with pytest.MonkeyPatch.context() as patch:  # so that default blocks are small, too
        patch.setattr(defaults, "_USUAL_BYTES", 300)
        patch.setattr(defaults, "_LARGEST_ROW_OF_CHUNKS", 500)
        patch.setattr(defaults, "_MOST_BYTES", 1500)
        check(on_cpu, tmp_path_factory.mktemp("job"), job)


@settings(max_examples=25)
@given(jobs(ranks=(2, 3)))
def test_so_it_does_on_every_device(run, tmp_path_factory, job):
    check(run, tmp_path_factory.mktemp("job"), job)


def test_an_axis_that_a_source_lacks_is_left_to_the_kernel(on_cpu):
    seen, out = set(), np.zeros_like(ITEMS)

    def add(*blocks):
        seen.add(tuple(block.shape for block in blocks))
        return sum(blocks)

    sources = ITEMS, ITEMS[0], ITEMS[:, :1], np.int32(1)
    on_cpu(add, sources, out, (4, 5))
    assert seen == {((4, 5, 6), (5, 6), (4, 1, 6), ())}
    kit.assert_same(out, sum(sources))


def test_sources_may_each_lack_an_axis(on_cpu, tmp_path):
    pytest.importorskip("zarr")
    column, row = np.arange(7)[:, None], np.arange(5)
    on_cpu(np.multiply, (column, row), tmp_path / "a.zarr", (2, 2))
    kit.assert_same(kit.read_zarr(tmp_path / "a.zarr"), column * row)


@pytest.mark.parametrize("device", ["emu", "cuda"])
def test_a_source_that_every_block_shares_is_uploaded_once_and_then_freed(device):
    pytest.importorskip("cupy")
    dark, out = Counted(ITEMS[0], (5, 6)), np.zeros_like(ITEMS)
    with Call(device, memory_limit=3 * ITEMS[0].nbytes) as acc:
        for times in range(1, 5):
            arrays.map_blocks(acc, (ITEMS, dark), out, 1, function=lambda a, b: a - b)
            assert acc.stats().bytes_to_device == times * (ITEMS.nbytes + ITEMS[0].nbytes)
    kit.assert_same(out, ITEMS - ITEMS[0])


def test_a_kernel_cannot_change_that_source_for_later_blocks(gpu):
    def spoil(block, dark):
        dark += 1
        return block - dark

    with Call("cuda") as acc:
        arrays.map_blocks(acc, (ITEMS, ITEMS[0]), out := np.zeros_like(ITEMS), 1, function=spoil)
    kit.assert_same(out, ITEMS - ITEMS[0] - 1)


def test_each_source_shares_its_chunks(on_cpu):
    sources = Counted(ITEMS, (4, 5, 6)), Counted(ITEMS, (6, 10, 6))
    on_cpu(np.add, sources, out := np.zeros_like(ITEMS), 1, halo=1)
    kit.assert_same(out, 2 * ITEMS)
    assert all((source.reads == 1).all() for source in sources)


def test_named_axes_that_do_not_line_up_are_refused(on_cpu):
    xarray, square = pytest.importorskip("xarray"), np.arange(16).reshape(4, 4)
    field = xarray.DataArray(square, dims=("y", "x"))
    for other in field.T, field[:, 0]:
        with pytest.raises(ValueError, match="do not line up"):
            on_cpu(np.add, (field, other), np.zeros_like(square))
    on_cpu(np.add, (field, arrays.open(other)[:, None]), out := np.zeros_like(square))
    kit.assert_same(out, square + square[:, :1])


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (same, {"source": (ITEMS, ITEMS[:, 0])}, ValueError, r"\(12, 10, 6\) and \(12, 6\)"),
        (same, {"source": ()}, ValueError, "no source"),
        (same, {"zoom": 0.5}, ValueError, r"made \(4, 10, 6\).* call for \(2, 5, 3\)"),
        (same, {"zoom": (1, 0.5, 1)}, ValueError, r"call for \(4, 5, 6\)"),
        (halved, {}, ValueError, r"made \(2, 5, 3\) of a block of \(4, 10, 6\).*pass zoom"),
        (halved, {"zoom": 0.5, "shape": 3}, ValueError, "multiple of 2"),
        (halved, {"zoom": (0.5, 0.5)}, ValueError, "each of the 3 axes"),
        (halved, {"zoom": 0}, ValueError, "above 0"),
        (halved, {"zoom": float("nan")}, ValueError, "above 0"),
        (halved, {"zoom": "half"}, TypeError, "Pass numbers"),
        (same, {"drop_axis": 2}, ValueError, r"call for \(4, 10\)"),
        (lambda b: b.sum(1), {"drop_axis": 2}, ValueError, r"made \(4, 6\)"),
        (same, {"drop_axis": 3}, ValueError, "drop_axis: axis 3 is out of bounds"),
        (same, {"drop_axis": (0, 0)}, ValueError, "repeated axis"),
        (lambda b: (b, b), {}, ValueError, "results number 2, and the outs 1"),
        (same, {"with_position": True, "position": 1}, TypeError, "Rename yours"),
    ],
)
def test_what_is_wrong_is_refused_and_leaves_nothing(
    run, tmp_path, function, options, error, message
):
    pytest.importorskip("zarr")
    with pytest.raises(error, match=message):
        run(function, **{"source": ITEMS, "out": tmp_path / "a.zarr", "shape": 4, **options})
    assert not os.listdir(tmp_path)


def test_no_out_is_written_if_another_is_wrong(run, tmp_path):
    first = kit.write_zarr(tmp_path, np.zeros_like(ITEMS), (4, 10, 6))
    for second in np.zeros((12, 10, 5)), np.zeros((11, 10, 6)), np.zeros(ITEMS.shape, bool):
        with pytest.raises(ValueError, match=r"out has the shape|cannot hold"):
            run(lambda block: (block, block), ITEMS, (first, second))
    with pytest.raises(ValueError, match="read-only"):
        run(lambda block: (block, block), ITEMS, (first, np.broadcast_to(0, ITEMS.shape)))
    assert not first[...].any()


def test_an_out_that_rounds_otherwise_than_the_kernel_is_not_written(on_cpu):
    with pytest.raises(ValueError, match=r"shape \(5,\), but the results make up \(6,\)"):
        on_cpu(halved, np.arange(1, 12), out := np.zeros(5), 4, zoom=0.5)
    assert not out.any()


def test_two_outs_may_interleave_but_not_overlap(on_cpu, tmp_path):
    both, twice = np.zeros((*ITEMS.shape, 2), "i4"), lambda block: (block, -block)
    on_cpu(twice, ITEMS, (both[..., 0], both[..., 1]), 4)
    kit.assert_same(both, np.stack([ITEMS, -ITEMS], -1))
    stored = kit.write_zarr(tmp_path / "a.zarr", ITEMS, (4, 10, 6))
    for outs in (
        (both[..., 0], both[::-1, ..., 0]),
        (stored, stored),
        (stored, tmp_path / "a.zarr"),
        (tmp_path / "b.npy", f"{tmp_path}/./b.npy"),
    ):
        with pytest.raises(ValueError, match="outs overlap"):
            on_cpu(twice, ITEMS, outs, overwrite=True)


def test_a_source_that_is_broadcast_or_dropped_from_is_not_written_in_place(on_cpu):
    cube, plane = np.ones((4, 4, 4)), np.ones((4, 4))
    with pytest.raises(ValueError, match="overlaps the source"):
        on_cpu(lambda a, b: (a + b).sum(2), (cube, plane), plane, (2, 2), drop_axis=2)
    on_cpu(np.add, (cube, plane), cube, (2, 2))
    assert (cube == 2).all()


def test_a_rounded_zoom_calls_the_kernel_once_for_each_block(on_cpu, tmp_path):
    starts = []

    def note(block, position):
        starts.append(position[0].start)
        return block[::2]

    on_cpu(note, np.arange(11), tmp_path / "a.npy", 4, zoom=0.5, with_position=True)
    assert sorted(starts) == [0, 4, 8]
    kit.assert_same(np.load(tmp_path / "a.npy"), np.arange(0, 11, 2))


class RunningSum(vpp.VPP_ACC):
    SEQUENTIAL = True

    def kernel(self, block):
        sums = block.cumsum() + (self.state or 0)
        self.state = sums[-1]
        return sums[::2]


def test_a_sequential_accelerator_keeps_its_order_under_a_rounded_zoom(tmp_path):
    with RunningSum("cpu") as acc:
        with pytest.raises(ValueError, match=r"multiple of \(2,\)"):
            arrays.map_blocks(acc, np.arange(11), tmp_path / "a.npy", 4, zoom=0.5)
        arrays.map_blocks(acc, np.arange(11), out := np.zeros(6, int), 4, zoom=0.5)
    kit.assert_same(out, np.arange(11).cumsum()[::2])


def test_a_pipe_and_a_store_may_be_outs_of_one_job(on_cpu, tmp_path):
    pytest.importorskip("zarr")
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = threading.Thread(target=lambda: (tmp_path / "a.npy").write_bytes(pipe.read_bytes()))
    reader.start()
    on_cpu(lambda block: (halved(block),) * 2, ITEMS, (pipe, tmp_path / "a.zarr"), 4, zoom=0.5)
    reader.join()
    kit.assert_same(np.load(tmp_path / "a.npy"), halved(ITEMS))
    kit.assert_same(kit.read_zarr(tmp_path / "a.zarr"), halved(ITEMS))


def test_default_blocks_shrink_to_suit_a_limit(tmp_path):
    items = np.ones((1000, 1000), "u1")
    with Call("cpu", memory_limit=100_000) as acc:
        arrays.map_blocks(acc, (items, items), tmp_path / "a.npy", function=np.add)
    assert acc.stats().peak_bytes <= 100_000
    kit.assert_same(np.load(tmp_path / "a.npy"), 2 * items)


def test_scipy_runs_on_every_device(device):
    ndimage = pytest.importorskip("scipy.ndimage")

    class Smooth(vpp.VPP_ACC):
        def kernel(self, block):
            return self.scipy.ndimage.gaussian_filter(block, 1, truncate=2)

    items, out = ITEMS[..., 0].astype("f4"), np.zeros(ITEMS.shape[:2], "f4")
    with Smooth(device) as acc:
        arrays.map_blocks(acc, items, out, (4, 5), halo=2)
        assert not hasattr(acc.scipy, "nothing")
        acc.scipy = ndimage
        assert acc.scipy is ndimage
    np.testing.assert_allclose(out, ndimage.gaussian_filter(items, 1, truncate=2), rtol=1e-5)
