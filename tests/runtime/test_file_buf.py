"""How `file_buf` lays ranges out in a buffer. The files themselves are tested in tests/files."""

import numpy as np
import pytest

import vppacc as vpp
from tests.runtime.kit import identity, increment, nothing, numbers, pools, run, run_once


@pytest.fixture
def source(tmp_path):
    numbers(10, 100).tofile(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def src(acc):
    return acc.create_bufpool(vpp.input, vpp.h2c, dtype=np.int32)


@pytest.fixture
def dst(acc):
    return acc.create_bufpool(vpp.output, vpp.h2c, dtype=np.int32)


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([()], range(100, 110)),
        ([(None, 8)], [108, 109]),
        ([(None, 10)], []),
        ([(0,)], []),
        ([(2, 3), (0, 9), (1,)], [103, 104, 100]),
        ([(1, 5, 2), (1, 6, 5)], [0, 0, 105, 0, 0, 106]),
        ([(1, 9, 4), (1, 1, 0), (2, 2)], [101, 102, 103, 0, 109]),
    ],
    ids=["whole", "to the end", "at the end", "none", "in a row", "gaps", "after the last tied"],
)
def test_ranges_are_laid_out_in_items(acc, src, source, ranges, expected):
    def send(_):
        buffers = [acc.file_buf(src, source, *arguments) for arguments in ranges]
        assert all(buffer is buffers[0] for buffer in buffers)
        assert len(buffers[0]) == len(expected)
        acc.set_handle(acc.compute(identity, buffers[0]))

    def receive():
        sides = acc.get_handle().result().tolist(), acc.get_buf(src).tolist()
        acc.get_buf(src)[:] = -1  # a later gap must be zeroed again
        return sides

    assert run(acc, range(12), send, receive) == [(list(expected), list(expected))] * 12


def test_a_header_is_counted_in_bytes_both_ways(acc, src, dst, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_bytes(b"abc" + numbers(4).tobytes())

    def send():
        data = acc.file_buf(src, source, file_offset=1, header_bytes=3)
        acc.compute(increment, data, acc.file_buf(dst, target, 3, 2, header_bytes=1))

    run_once(acc, send)
    assert target.read_bytes() == bytes(9) + numbers(3, 2).tobytes()


def test_one_output_buffer_goes_to_many_files(acc, src, dst, source, tmp_path):
    def send():
        acc.file_buf(dst, tmp_path / "a", 2)
        acc.file_buf(dst, tmp_path / "b", 3, 1, 5)
        out = acc.file_buf(dst, tmp_path / "a", 2, 2)
        acc.compute(increment, acc.file_buf(src, source), out)

    assert np.array_equal(run_once(acc, send, lambda: acc.get_buf(dst)), numbers(10, 101))
    assert np.fromfile(tmp_path / "a", np.int32).tolist() == [101, 102, 109, 110]
    assert np.fromfile(tmp_path / "b", np.int32).tolist() == [0, 106, 107, 108]


@pytest.mark.parametrize(("count", "buf_offset"), [(3, 2), (1, 4), (2, 1), (9, 0), (3, 4)])
def test_an_overlap_raises_at_the_call_and_changes_nothing(acc, src, source, count, buf_offset):
    def send():
        buffer = acc.file_buf(src, source, 3, 0, 2)
        with pytest.raises(ValueError, match="overlap"):
            acc.file_buf(src, source, count, 0, buf_offset)
        acc.compute(nothing, buffer)

    assert run_once(acc, send, lambda: acc.get_buf(src).tolist()) == [0, 0, 100, 101, 102]


def test_a_buffers_size_is_fixed_at_its_first_use(acc, src, source):
    def send():
        acc.compute(nothing, acc.file_buf(src, source, 2))
        with pytest.raises(vpp.UsageError, match="fixed"):
            acc.file_buf(src, source, 2)

    assert run_once(acc, send, lambda: acc.get_buf(src).tolist()) == [100, 101]


@pytest.mark.parametrize("used", [False, True])
def test_a_files_data_is_on_the_host_only_in_the_receive_body(acc, src, source, used):
    def untouchable(buffer):
        for touch in (np.asarray, lambda b: b.host, lambda b: b[0], lambda b: b[1:][0]):
            with pytest.raises(vpp.UsageError, match="receive body"):
                touch(buffer)

    def send():
        buffer = acc.file_buf(src, source)
        acc.set_handle(buffer)
        acc.custom_sync_outputs(lambda: untouchable(buffer))
        untouchable(buffer)
        if used:
            acc.compute(nothing, buffer).result()
            untouchable(buffer)

    assert run_once(acc, send, lambda: (acc.get_handle()[1], acc.get_buf(src)[2])) == (101, 102)


@pytest.mark.parametrize("no_file", [None, 0])
def test_with_no_file_an_output_only_gets_room(acc, src, dst, source, no_file):
    def send():
        acc.compute(increment, acc.file_buf(src, source)[:3], acc.file_buf(dst, no_file, 3))

    assert run_once(acc, send, lambda: acc.get_buf(dst).tolist()) == [101, 102, 103]
    assert acc.stats().bytes_written == 0


def test_no_room_is_not_the_dummy(acc, src, dst, source):
    def send():
        acc.compute(nothing, acc.file_buf(src, source), acc.file_buf(dst, None, 0))

    assert run_once(acc, send, lambda: len(acc.get_buf(dst))) == 0


@pytest.mark.parametrize("dummy_first", [False, True])
@pytest.mark.parametrize(("capacity", "nbytes"), [(0, 40), (3, 6), (500, 1000)])
def test_the_dummy_output_has_the_capacity_or_the_bytes_of_the_largest_input(
    acc, src, source, capacity, nbytes, dummy_first
):
    dummies = acc.create_bufpool(vpp.output, vpp.h2c, dtype=np.int16, capacity=capacity)
    smaller, larger_output = pools(acc)

    def send():
        early = acc.file_buf(dummies, 0, 0) if dummy_first else None
        others = (
            acc.alloc_buf(smaller, 2),
            acc.file_buf(src, source),
            acc.alloc_buf(larger_output, 99),
        )
        dummy = early if dummy_first else acc.file_buf(dummies, 0, 0)
        assert dummy.nbytes == nbytes
        acc.set_handle(acc.compute(lambda out, *_: out.nbytes, dummy, *others))

    sizes = run_once(acc, send, lambda: (acc.get_handle().result(), acc.get_buf(dummies).nbytes))
    assert sizes == (nbytes, nbytes)


@pytest.mark.parametrize("name", ["count", "file_offset", "buf_offset", "header_bytes"])
@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (1.0, TypeError)])
def test_a_bad_number_is_named_at_the_call(acc, src, source, name, value, error):
    def send():
        with pytest.raises(error, match=name):
            acc.file_buf(src, source, **{name: value})

    run_once(acc, send)
