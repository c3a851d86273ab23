"""A server that fails, or whose objects change, gives an error or the right values."""

import errno
import itertools
import shutil

import numpy as np
import pytest

from tests.arrays import kit
from tests.arrays.remote.servers import KEY, SECRET
from tests.arrays.remote.ways import (
    ITEMS,
    LAYOUTS,
    OVER_HTTP,
    OVER_S3,
    all_that_it_says,
    open_remote,
    write,
)

SHARDED = ["shards", "unknown codec in shards"]
WAYS = ["URL", "fsspec", *OVER_S3]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_failure_is_an_error_that_names_the_object(cpu, server, way, layout):
    write(server, layout)
    array = open_remote(server, way)
    faults = {403: "refused access", 503: "answered 503", "cut": "cut short"}
    for fault, words in faults.items():
        server.fail_chunks_with(fault)
        with pytest.raises(OSError, match=words) as caught:
            kit.read(cpu, array[:4, :6])
        assert caught.value.filename.endswith("/a/c/0/0")
        assert isinstance(caught.value, PermissionError) == (fault == 403)
        assert not any(word in all_that_it_says(caught.value) for word in (KEY, SECRET))
    server.fail_chunks_with(None)
    kit.assert_same(kit.read(cpu, array[:4, :6]), ITEMS[:4, :6])


@pytest.mark.parametrize("way", ["URL", "fsspec", "S3 URL"])
@pytest.mark.parametrize("layout", SHARDED)
@pytest.mark.parametrize("fault", ["short", "shifted"])
def test_other_bytes_than_were_asked_for_are_an_error(cpu, server, way, layout, fault):
    write(server, layout)
    array = open_remote(server, way)
    server.meddle = lambda request: None if request.range.startswith("bytes=-") else fault
    with pytest.raises(OSError, match="a/c/0/0"):
        kit.read(cpu, array[:4, :6])


@pytest.mark.parametrize("way", [*OVER_HTTP, "S3 URL"])
@pytest.mark.parametrize("fault", [503, "cut"])
def test_a_passing_failure_is_retried(cpu, server, way, fault):
    write(server, "shards")
    array, faults = open_remote(server, way), itertools.cycle([fault, None])
    server.meddle = lambda request: next(faults)
    kit.assert_same(kit.read(cpu, array[:4]), ITEMS[:4])
    assert len(server.take_chunk_requests()) == 4


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_store_that_has_gone_gives_no_fill_values(cpu, server, way, layout):
    write(server, layout)
    kit.read(cpu, (array := open_remote(server, way))[:4])
    shutil.rmtree(server.folder / "a")
    with pytest.raises(OSError, match="changed or moved") as caught:
        kit.read(cpu, array[:4])
    assert caught.value.errno == errno.ESTALE


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layout", SHARDED)
@pytest.mark.parametrize("kind", ["as long", "shorter"])
def test_a_shard_that_is_replaced_after_its_index_is_read_again(cpu, server, way, layout, kind):
    stored, new = write(server, layout), ITEMS[:8][::-1] * (kind == "as long") + (kind == "shorter")
    array, replacements = open_remote(server, way), [new]

    def replace_the_shard(request):
        if request.range and not request.range.startswith("bytes=-") and replacements:
            stored[:8] = replacements.pop()

    server.meddle = replace_the_shard
    kit.assert_same(kit.read(cpu, array[4:8, 18:]), new[4:, 18:])


@pytest.mark.parametrize("way", WAYS)
def test_a_chunk_that_is_written_after_its_index_was_read(cpu, server, way):
    stored = write(server, "shards", part=np.s_[:4])
    array = open_remote(server, way)
    assert not kit.read(cpu, array[4:8]).any()
    stored[4:8] = ITEMS[4:8]
    kit.assert_same(kit.read(cpu, array[4:8]), ITEMS[4:8])


@pytest.mark.parametrize("layout", SHARDED)
def test_a_shard_that_never_stays_the_same_is_an_error(cpu, server, layout):
    stored, numbers = write(server, layout), itertools.count(1)
    array = open_remote(server)
    server.meddle = lambda request: stored.__setitem__((0, 0), next(numbers))
    with pytest.raises(OSError, match="changed or moved"):
        kit.read(cpu, array[:4, :6])


@pytest.mark.parametrize("way", ["URL", "fsspec"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [0, 30])
def test_damage_names_the_chunk_until_it_is_mended(cpu, server, way, layout, length):
    write(server, layout)
    array, path = open_remote(server, way), server.folder / "a/c/0/0"
    path.write_bytes((sound := path.read_bytes())[:length])
    with pytest.raises(ValueError, match=rf"{server.url}/a/c/0/0: chunk \(0, 0\)"):
        kit.read(cpu, array[:4, :6])
    path.write_bytes(sound)
    kit.assert_same(kit.read(cpu, array[:4, :6]), ITEMS[:4, :6])
