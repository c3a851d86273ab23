"""A remote array gives the values that zarr reads from its folder, with few requests."""

import collections
import pickle
import threading
from functools import partial

import numpy as np
import pytest

from tests.arrays import kit
from tests.arrays.remote.servers import PATIENCE_S, Server
from tests.arrays.remote.ways import ITEMS, LAYOUTS, OVER_HTTP, OVER_S3, noise, open_remote, write
from vppacc import arrays


def wait_at(barrier, request):
    barrier.wait()


@pytest.mark.parametrize("way", OVER_HTTP + OVER_S3)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_and_chunks_that_were_never_written(cpu, server, way, layout):
    expected = write(server, layout, part=np.s_[:7, :15], fill_value=7)[...]
    array = open_remote(server, way)
    assert array.route == ("library" if "unknown" in layout else "host")
    for key in np.s_[:], np.s_[3:13, 5::4], np.s_[[9, 2], 20:]:
        kit.assert_same(kit.read(cpu, array[key]), expected[key])


def test_random_arrays_and_selections(acc, server):
    zarr, rng = pytest.importorskip("zarr"), np.random.default_rng(0)
    for _ in range(12):
        shape = rng.integers(1, 12, rng.integers(1, 4))
        chunks, options = rng.integers(2, 6, len(shape)), {"version": int(rng.choice([2, 3, 3]))}
        if options["version"] == 3 and rng.random() < 0.7:
            shards = tuple((chunks * rng.integers(1, 4, len(shape))).tolist())
            options["shards"] = {
                "shape": shards,
                "index_location": rng.choice(["start", "end"]).item(),
            }
        options |= [{}, {"compressors": None}, {"compressors": "auto"}][rng.integers(3)]
        items = kit.values(tuple(shape.tolist()), rng.choice(["u1", "<i2", ">f8"]))
        part = tuple(slice(rng.integers(1, 2 * length + 1)) for length in shape)
        write(server, "chunks", items, tuple(chunks.tolist()), part=part, overwrite=True, **options)
        expected, array = zarr.open_array(server.folder / "a")[...], open_remote(server)
        assert array.route == "host"
        for _ in range(3):
            key = tuple(slice(rng.integers(n), None, rng.choice([1, 1, 3, -2])) for n in shape)
            kit.assert_same(kit.read(acc, array[key]), expected[key])
        kit.assert_same(kit.read(acc, array[...]), expected)


@pytest.mark.parametrize("layout", ["chunks", "unknown codec"])
def test_an_array_with_no_axes(cpu, server, layout):
    write(server, layout, np.array(5, "i4"), ())
    assert kit.read(cpu, open_remote(server)[...]) == 5


def test_the_reason_for_its_route(server):
    write(server)
    assert "server" in open_remote(server).why_not_on_device


def test_other_stores_are_left_to_zarr(cpu, server):
    zarr = pytest.importorskip("zarr")
    write(server)
    remote = open_remote(server, "obstore")._source.array.store
    wrapped = zarr.open_array(zarr.storage.WrapperStore(remote), path="a", mode="r")
    for source in wrapped, zarr.create_array({}, data=ITEMS):
        array = arrays.open(source)
        assert array.route == "library"
        kit.assert_same(kit.read(cpu, array[:]), ITEMS)


@pytest.mark.parametrize("way", OVER_HTTP)
def test_a_block_can_go_to_another_process(cpu, server, way):
    write(server, "shards")
    kit.read(cpu, (block := open_remote(server, way)[:4]))
    kit.assert_same(kit.read(cpu, pickle.loads(pickle.dumps(block))), ITEMS[:4])


@pytest.mark.parametrize("way", [*OVER_HTTP, "S3 URL"])
def test_neighbours_share_a_request_and_distant_chunks_do_not(cpu, server, way):
    items = noise((64, 1 << 16))
    write(server, "chunks", items, (1, 1 << 16), shards=items.shape, compressors=None)
    array = open_remote(server, way)
    for rows, count in (np.s_[:40], 1 + 1), (np.s_[::3], 1), ([0, 1, 30, 31, 60], 3), (np.s_[:], 1):
        kit.assert_same(kit.read(cpu, array[rows]), items[rows])
        assert len(server.take_chunk_requests()) == count


def test_a_long_range_is_split(cpu, server):
    items = noise((20, 1 << 20))
    write(server, "chunks", items, (1, 1 << 20), shards=items.shape, compressors=None)
    kit.assert_same(kit.read(cpu, open_remote(server)[:]), items)
    assert len(server.take_chunk_requests()) == 1 + 3


@pytest.mark.parametrize("way", OVER_HTTP)
def test_blocks_that_want_an_index_at_the_same_time_share_one_request(cpu, server, way):
    write(server, shards=(16, 12))
    array, last_has_begun = open_remote(server, way), threading.Event()

    def hold_the_first_shard(request):
        """Until a later block has asked for the other."""
        if request.path.endswith("c/0/1"):
            last_has_begun.set()
        last_has_begun.wait(PATIENCE_S)

    server.meddle = hold_the_first_shard
    keys = np.s_[:4, :6], np.s_[4:8, :6], np.s_[8:, :], np.s_[8:, :6], np.s_[:4, :]
    for key, result in zip(keys, cpu.map(array[key] for key in keys), strict=True):
        kit.assert_same(kit.as_array(result), ITEMS[key])
    indexes = [r.path for r in server.take_chunk_requests() if r.range.startswith("bytes=-")]
    assert sorted(indexes) == ["/a/c/0/0", "/a/c/0/1"]


@pytest.mark.parametrize("way", [*OVER_HTTP, "S3 URL"])
@pytest.mark.parametrize("shards", [None, (2, 1)])
def test_many_requests_are_in_flight_at_once(cpu, server, way, shards):
    items = noise((2, 48))
    write(server, "chunks", items, (1, 1), shards=shards)
    array, all_have_come = open_remote(server, way), threading.Barrier(48, timeout=PATIENCE_S)
    server.meddle = partial(wait_at, all_have_come)
    kit.assert_same(kit.read(cpu, array[0]), items[0])
    assert not all_have_come.broken


@pytest.mark.parametrize(("chunk_bytes", "most"), [(1, 64), (16 << 20, 4)])
def test_a_thin_slice_is_fetched_only_as_fast_as_it_is_decoded(server, chunk_bytes, most):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(
        server.folder / "a", shape=(99, chunk_bytes), dtype="u1", chunks=(1, chunk_bytes)
    )
    for row in range(99):
        (folder := server.folder / f"a/c/{row}").mkdir(parents=True)
        (folder / "0").write_bytes(b"never decoded")
    array, all_have_come = open_remote(server), threading.Barrier(most, timeout=PATIENCE_S)
    server.meddle = partial(wait_at, all_have_come)
    located = array._source.locate(np.argwhere(np.ones((99, 1))))
    next(located)
    server.meddle = lambda request: None
    open_remote(server)  # which gives any further request the time to arrive
    assert len(server.take_chunk_requests()) == most
    assert len(list(located)) == 98


@pytest.mark.parametrize("way", OVER_HTTP)
@pytest.mark.parametrize("layout", ["shards", "unknown codec in shards"])
def test_a_server_that_ignores_ranges_sends_each_shard_once(cpu, tmp_path, way, layout):
    with Server(tmp_path, is_plain=True) as server:
        stored = write(server, layout)
        array = open_remote(server, way)
        kit.assert_same(kit.read(cpu, array[0]), ITEMS[0])
        blocks = list(array.iter_blocks((4, 6)))
        for block, result in zip(blocks, cpu.map(blocks), strict=True):
            kit.assert_same(kit.as_array(result), ITEMS[block.slices])
        requests = [r for r in server.take_chunk_requests() if r.method == "GET"]
        found = collections.Counter((r.path, bool(r.range)) for r in requests)
        assert found == {("/a/c/0/0", True): 1, ("/a/c/0/0", False): 1, ("/a/c/1/0", False): 1}
        stored[:4] = 0  # which changes the shard's size
        assert not kit.read(cpu, array[0]).any()


def test_kept_shards_make_room_for_others(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("vppacc.arrays._zarr.remote.client._DOWNLOADED_BYTES", 1)
    with Server(tmp_path, is_plain=True) as server:
        write(server, "shards")
        array = open_remote(server)
        for row in 0, 1, 8, 9, 2:
            kit.assert_same(kit.read(cpu, array[row]), ITEMS[row])
        whole = [r.path for r in server.take_chunk_requests() if r.method == "GET" and not r.range]
        assert whole == ["/a/c/0/0", "/a/c/1/0", "/a/c/0/0"]
