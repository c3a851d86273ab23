"""Whole files: every kind of source and target, many at a time, and nothing lost."""

import errno
import gzip
import io
import os
import pathlib
import resource
import threading
from concurrent.futures import CancelledError

import pytest

import vppacc as vpp
from tests.filters.lz4.samples import KIB, converted, mixed, noise, pyarrow_decompress, text
from vppacc.filters import lz4

DATA = mixed(300 * KIB)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, data):
    path = pathlib.Path(name)
    path.write_bytes(data)
    return path


def read(name):
    return pathlib.Path(name).read_bytes()


@pytest.fixture
def acc():
    """One compressor, for what does not depend on the device."""
    with lz4.Compressor("emu", batch_size=128 * KIB) as acc:
        yield acc


@pytest.mark.parametrize("mode", [vpp.h2c, vpp.p2p])
@pytest.mark.parametrize("size", [0, 1, 256 * KIB, len(DATA)])
def test_round_trip(device, mode, size):
    write("a", DATA[:size])
    packed = lz4.compress_file("a", "a.lz4", device=device, mode=mode)
    unpacked = lz4.decompress_file("a.lz4", "b", device=device, mode=mode)
    assert read("b") == DATA[:size]
    assert packed.bytes_read == unpacked.bytes_written == size
    assert packed.bytes_written == unpacked.bytes_read == len(read("a.lz4"))


def test_only_compressed_bytes_come_back(acc):
    outcome = acc.convert(write("a", DATA), "a.lz4")
    assert acc.stats().iterations >= 3
    assert acc.stats().bytes_to_host <= outcome.bytes_written < len(DATA) / 1.5


def test_a_small_file_does_not_upload_a_whole_batch(acc):
    acc.convert(write("a", b"small"), "a.lz4")
    assert acc.stats().bytes_to_device == 5


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("size", [256 * KIB, len(DATA)])
def test_pipes_give_the_same_frame_as_files(acc, blocking, size):
    acc.convert(write("a", DATA[:size]), "a.lz4")
    reading, writing = os.pipe()
    os.set_blocking(reading, blocking)

    def feed():
        with open(writing, "wb", buffering=0) as pipe:
            for start in range(0, size, 7001):
                pipe.write(DATA[:size][start : start + 7001])

    feeder = threading.Thread(target=feed)
    feeder.start()
    with open(reading, "rb") as pipe:
        acc.convert(pipe, "b.lz4", mode=vpp.p2p)
    feeder.join()
    assert read("b.lz4") == read("a.lz4")


def test_open_files_are_read_from_their_position_and_appended_to(compressor, decompressor):
    write("a", b"skipped" + DATA)
    with open("a", "rb") as source, open("a.lz4", "wb") as target:
        source.read(7)
        target.write(b"prefix")
        compressor.convert(source, target)
    with open("a.lz4", "rb") as source, open(write("b", b"old"), "ab") as target:
        assert source.read(6) == b"prefix"
        decompressor.convert(source, target)
    assert read("b") == b"old" + DATA


def test_a_wrapper_is_used_through_its_own_methods(acc):
    write("a.gz", gzip.compress(noise(200 * KIB)))
    with gzip.open("a.gz") as source, gzip.open("b.gz", "wb") as target:
        acc.convert(source, target)
    assert pyarrow_decompress(gzip.decompress(read("b.gz"))) == noise(200 * KIB)


def test_a_file_that_claims_no_size_is_read_whole(acc):
    acc.convert("/proc/version", "a.lz4")
    assert pyarrow_decompress(read("a.lz4")) == read("/proc/version") != b""


def test_the_sources_mode_and_time_are_kept(acc):
    write("a", DATA).chmod(0o640)
    os.utime("a", ns=(1, 1_234_567_890_000_000_000))
    acc.convert("a", "a.lz4")
    status = os.stat("a.lz4")
    assert (status.st_mode & 0o7777, status.st_mtime_ns) == (0o640, 1_234_567_890_000_000_000)


def test_the_target_appears_only_when_complete(acc):
    seen = []
    acc.convert(write("a", DATA), "b", progress=lambda n: seen.append((n, os.path.exists("b"))))
    assert seen == [(128 * KIB, False), (128 * KIB, False), (44 * KIB, False)]
    assert sorted(os.listdir()) == ["a", "b"]


def test_nothing_is_overwritten_unasked(acc):
    write("a", DATA)
    write("b", b"old")
    with pytest.raises(FileExistsError):
        acc.convert("a", "b")
    assert read("b") == b"old"
    acc.convert("a", "b", overwrite=True)
    assert pyarrow_decompress(read("b")) == DATA


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_no_source_is_ever_a_target(acc, link):
    write("a", b"first")
    write("b", b"second")
    link("b", "also b")
    pairs = [("a", "also b"), ("b", "b"), ("b", "c")]
    first, second, third = acc.convert_many(pairs, overwrite=True)
    assert first.error and second.error and not third.error
    assert read("b") == read("also b") == pyarrow_decompress(read("c")) == b"second"


def test_a_file_is_not_appended_to_itself(acc):
    with open(write("a", DATA), "ab") as target, pytest.raises(OSError, match="input"):
        acc.convert("a", target)
    assert read("a") == DATA


def test_many_files_share_one_run_and_few_descriptors(acc):
    names = [str(write(f"{number}", text(number))) for number in range(200)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 64, limits[1]))
    try:
        outcomes = list(acc.convert_many((name, f"{name}.lz4") for name in names))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [(each.source, each.error) for each in outcomes] == [(name, None) for name in names]
    assert acc.stats().jobs == 200
    assert all(pyarrow_decompress(read(f"{name}.lz4")) == read(name) for name in names)


def test_a_bad_file_fails_alone(compressor, decompressor):
    good = converted(compressor, DATA)
    contents = [good, good[:-9], good, good[:999] + b"!" + good[1000:], good, b"text", good]
    pairs = [(write(f"{i}.lz4", content), f"{i}") for i, content in enumerate(contents)]
    stream = io.BytesIO()
    pairs[4] = io.BytesIO(good), stream  # cannot start over when the file before it fails
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed_pipe:
        pairs += [("missing", "7"), ("0.lz4", closed_pipe), ("0.lz4", "9")]
        errors = [outcome.error for outcome in decompressor.convert_many(pairs)]

    assert [i for i, error in enumerate(errors) if error] == [1, 3, 5, 7, 8]
    assert all(str(errors[i]).startswith(f"{i}.lz4: ") for i in (1, 3, 5))
    assert (errors[7].errno, errors[8].errno) == (errno.ENOENT, errno.EPIPE)
    assert sorted(name for name in os.listdir() if not name.endswith(".lz4")) == [*"0269"]
    assert all(read(name) == DATA for name in "0269")
    assert stream.getvalue() == DATA


def test_stopping_early_leaves_only_whole_files_and_a_usable_accelerator(acc):
    write("a", DATA)
    outcomes = acc.convert_many(("a", f"{number}.lz4") for number in range(20))
    next(outcomes)
    outcomes.close()
    assert sorted(os.listdir()) == ["0.lz4", "a"]
    assert converted(acc, DATA) == read("0.lz4")


def test_a_cancel_is_not_taken_for_success(acc):
    write("a", DATA)
    with pytest.raises(CancelledError):
        list(acc.convert_many([("a", "b"), ("a", "c")], progress=lambda _: acc.cancel()))
    assert os.listdir() == ["a"]


@pytest.mark.parametrize("step", ["link", "replace"])
@pytest.mark.parametrize("way", ["compress", "decompress"])
def test_an_interrupt_while_a_file_gets_its_name_leaves_the_old_file_or_the_whole_new_one(
    compressor, decompressor, way, step, monkeypatch
):
    def then_interrupt(*args, real=getattr(os, step), **options):  # noqa: B008
        real(*args, **options)
        raise KeyboardInterrupt

    acc, data = compressor, DATA
    if way == "decompress":
        acc, data = decompressor, converted(compressor, DATA)
    acc.convert(write("source", data), "whole")
    target = write("target", b"old")
    monkeypatch.setattr(os, step, then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        acc.convert("source", target, overwrite=True)
    expected = pathlib.Path("whole").read_bytes() if step == "replace" else b"old"
    assert target.read_bytes() == expected
    assert sorted(os.listdir()) == ["source", "target", "whole"]
