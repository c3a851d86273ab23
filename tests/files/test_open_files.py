"""Files and descriptors that the caller opened."""

import fcntl
import gzip
import io
import os
import tempfile

import pytest

import vppacc as vpp
from tests.files.kit import LARGE, Copier, contents, make, noise
from vppacc._files.moving import Span
from vppacc._files.routes import PLAIN
from vppacc._files.table import FileTable


def test_an_open_file_is_flushed_and_never_emptied(acc):
    data = noise(LARGE)
    with open("out", "w+b") as file:
        file.write(b"header")
        acc.write(file, data, 6)
        file.write(b"HEAD")
        assert acc.read(file) == b"headerHEAD" + data[4:]


def test_an_open_file_may_be_closed_as_soon_as_the_call_returns(acc):
    data = make("in", LARGE)
    make("decoy", LARGE, 1)

    def send():
        with open("in", "rb") as reading, open("out", "wb") as writing:
            source = acc.file_buf(acc.source, reading)
            target = acc.file_buf(acc.target, writing.fileno(), LARGE)
        with open("decoy", "r+b"), open("decoy", "r+b"):  # these take the same numbers
            acc.compute(source, target).result()

    acc.once(send)
    assert [contents("out"), contents("decoy")] == [data, noise(LARGE, 1)]


def test_an_open_file_can_be_changed_in_place(acc):
    data = make("file", 2 * LARGE + 2)

    def send():
        source = acc.file_buf(acc.source, "file", LARGE + 1)
        acc.compute(source, acc.file_buf(acc.target, file, LARGE + 1, LARGE + 1))

    with open("file", "r+b") as file:
        acc.once(send)
    assert contents("file") == 2 * data[: LARGE + 1]


@pytest.mark.parametrize("flags", [0, os.O_DIRECT, os.O_DIRECT | os.O_SYNC])
def test_a_descriptor_takes_any_range_and_keeps_its_flags(acc, flags, needs_direct_io):
    expected = bytearray(make("file", 3 * LARGE))
    fd = os.open("file", os.O_RDWR | flags)
    before = fcntl.fcntl(fd, fcntl.F_GETFL)
    os.lseek(fd, 11, os.SEEK_SET)
    for size, offset in [(1, 0), (511, 4095), (LARGE + 4097, 3), (LARGE, LARGE)]:
        expected[offset : offset + size] = data = noise(size, size)
        acc.write(fd, data, offset)
        assert acc.read(fd, size, offset) == data
    assert (fcntl.fcntl(fd, fcntl.F_GETFL), os.lseek(fd, 0, os.SEEK_CUR)) == (before, 11)
    os.close(fd)
    assert contents("file") == expected


@pytest.mark.parametrize("flags", [0, os.O_APPEND, os.O_DIRECT, os.O_DIRECT | os.O_APPEND])
def test_appends_follow_what_the_file_has_and_move_its_position(acc, flags, needs_direct_io):
    chunks = [make("file", 5), noise(LARGE + 3, 1), b"x", noise(LARGE, 2)]
    fd = os.open("file", os.O_WRONLY | flags)
    acc.append(fd, chunks[1:])
    assert os.lseek(fd, 0, os.SEEK_CUR) == sum(map(len, chunks))
    os.close(fd)
    assert contents("file") == b"".join(chunks)


def test_a_file_open_for_appending_needs_append(acc):
    data = make("file", 5)
    with open("file", "ab") as file, pytest.raises(vpp.UsageError, match="append=True"):
        acc.write(file, b"x")
    assert contents("file") == data


def test_an_append_takes_no_offset():
    def sync(target):
        acc.sync_output_to_file(target, "out", file_offset=1, append=True)

    with Copier() as acc, pytest.raises(ValueError, match="Leave out the offset"):
        acc.once(lambda: acc.send_sync(b"x", sync))


def test_a_file_open_the_wrong_way_is_refused(acc):
    data = make("file", LARGE)
    with open("file", "rb") as file, pytest.raises(OSError, match="not open for writing: 'file'"):
        acc.write(file, noise(LARGE, 1))
    with open("file", "ab") as file, pytest.raises(OSError, match="not open for reading: 'file'"):
        acc.read(file)
    assert contents("file") == data


def test_a_closed_descriptor_is_named():
    with Copier() as acc, pytest.raises(OSError, match="descriptor 987"):
        acc.read(987)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: gzip.GzipFile("file", "wb"),
        lambda: io.BufferedWriter(gzip.GzipFile("file", "wb")),
        lambda: open("file", "w"),  # noqa: SIM115
        io.BytesIO,
    ],
)
def test_a_wrapper_is_a_type_error(wrap):
    with Copier() as acc, wrap() as file:
        with pytest.raises(TypeError, match="plain binary file"):
            acc.write(file, b"x")
        with pytest.raises(TypeError, match="plain binary file"):
            acc.read(file)


@pytest.mark.parametrize("create", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
def test_temporary_files_work(acc, create, folder):
    with create(dir=folder) as file:
        acc.write(file, data := noise(LARGE + 1))
        assert acc.read(file) == data


def test_a_duplicate_that_is_being_closed_is_not_handed_out_again(monkeypatch):
    files, close, taken = FileTable(), os.close, []

    def close_slowly(fd):  # the next call comes meanwhile, as it may from another thread
        monkeypatch.setattr(os, "close", close)
        taken.append(files.output(file, False, PLAIN))
        close(fd)

    with open("out", "wb") as file:
        monkeypatch.setattr(os, "close", close_slowly)
        files.output(file, False, PLAIN)
        taken[0].write(Span(memoryview(b"x")), 0)
    assert files.close() is None
    assert contents("out") == b"x"
