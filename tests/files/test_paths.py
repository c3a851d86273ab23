"""Paths: created, emptied once, never at the cost of an input, and held open within bounds."""

import errno
import os
import resource
from pathlib import Path

import pytest

import vppacc as vpp
from tests.files.kit import LARGE, Copier, contents, make, noise, open_files_under
from vppacc._files import holding, inspecting


@pytest.fixture
def one_open_path(monkeypatch):
    monkeypatch.setattr(holding, "MOST_OPEN_PATHS", 1)


def test_an_output_path_is_emptied_once_in_each_run(acc):
    make("out", 3 * LARGE)
    for seed in range(2):
        chunks = [noise(LARGE - seed, seed + i) for i in range(2)]
        acc.append("out", chunks)
        assert contents("out") == b"".join(chunks)


def test_names_of_one_output_share_its_emptying(acc):
    make("out", 100)
    os.link("out", "alias")
    acc.run([("out", b"ab"), ("alias", b"cd"), ("./out", b"e")], lambda it: acc.send_append(*it))
    assert contents("out") == b"abcde"


def test_an_output_that_nothing_is_written_to_is_created_and_emptied(acc):
    for name in ("tied", "unsynced", "appended"):
        make(name, 100)

    def send(name):
        if name == "unsynced":
            acc.custom_sync_outputs(lambda: None)
        if name == "appended":
            acc.send_append(name, b"")
        else:
            acc.send_write(name, b"")

    names = ["tied", "unsynced", "appended", "new"]
    acc.run(names, send)
    assert [contents(name) for name in names] == [b""] * 4


@pytest.mark.parametrize("size", [10, LARGE])
def test_an_input_is_never_emptied_under_any_name(acc, size):
    data = make("in", size)
    os.link("in", "hard")
    os.symlink("in", "soft")

    def output_first(name):
        acc.file_buf(acc.target, name, size)
        acc.file_buf(acc.source, "in")

    def from_the_callback(name):
        acc.file_buf(acc.source, "in")
        acc.send_append(name, b"x")

    def read_when_open(name):
        with open("in", "rb") as file:
            acc.send_copy(file, name)

    def input_first(name):
        acc.send_copy("in", name)

    for name in ("in", "hard", "soft"):
        for send in (input_first, output_first, from_the_callback, read_when_open):
            with pytest.raises(vpp.UsageError, match="both an input and an output"):
                acc.run([name], send)
            assert contents("in") == data


def test_an_input_that_was_renamed_is_still_protected():
    data = make("in", 10)

    def send():
        acc.file_buf(acc.source, "in")
        os.rename("in", "moved")
        acc.file_buf(acc.target, "moved", 10)

    with Copier() as acc, pytest.raises(vpp.UsageError, match="both"):
        acc.once(send)
    assert contents("moved") == data


def test_the_next_run_may_read_this_runs_output_and_write_its_input(acc):
    data = make("a", LARGE)
    acc.copy("a", "b")
    acc.copy("b", "a")
    assert contents("a") == data


@pytest.mark.parametrize(
    "name", ["a b\n", os.fsdecode(b"\xff\xfe"), b"\xfd", Path("path")], ids=repr
)
def test_any_name_will_do(name):
    with Copier() as acc:
        acc.write(name, data := noise(LARGE))
        assert acc.read(name) == data


def test_many_paths_pass_under_a_low_limit_of_descriptors(acc):
    count = 60
    files = [make(f"in{i}", LARGE + i, i) for i in range(count)]
    acc.copy("in0", "out0")  # whatever the device opens, it opens now

    def send(first):
        for i in range(first, first + count // 2):
            source = acc.file_buf(acc.source, f"in{i}")
            target = acc.file_buf(acc.target, f"out{i}", len(files[i]))
        acc.compute(source, target)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, limits[1]))
    try:
        acc.run([0, count // 2], send)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [contents(f"out{i}") for i in range(count)] == files


def test_appends_carry_on_in_a_path_that_was_closed_meanwhile(acc, one_open_path):
    chunks = [noise(LARGE + i, i) for i in range(6)]
    acc.run(range(6), lambda i: acc.send_append(f"out{i % 2}", chunks[i]))
    assert [contents("out0"), contents("out1")] == [b"".join(chunks[i::2]) for i in range(2)]


def test_a_change_of_folder_does_not_move_a_tied_path(one_open_path, folder):
    data = make("a", LARGE) + make("b", LARGE, 1)
    os.mkdir("elsewhere")

    def tie():
        acc.file_buf(acc.source, "a")
        source = acc.file_buf(acc.source, "b")
        os.chdir("elsewhere")
        return source

    with Copier() as acc:
        assert acc.load(tie) == data


def _take_over_inode(old, new, data):
    """Delete `old`, and have `new` made with its inode, as ext4 and XFS are quick to do."""
    with open(old, "rb") as file:
        _, inode, generation = inspecting.identity_of(file.fileno(), os.fstat(file.fileno()))
    os.remove(old)
    for attempt in range(100):
        Path(f"try{attempt}").write_bytes(data)
        if generation and os.stat(f"try{attempt}").st_ino == inode:
            os.rename(f"try{attempt}", new)
            return
    pytest.skip("this file system does not reuse inodes, or has no generations")


def test_a_new_file_with_a_deleted_inputs_inode_is_no_input():
    data = make("in", 10)

    def send():
        source = acc.file_buf(acc.source, "in")
        _take_over_inode("in", "out", b"older contents")
        acc.compute(source, acc.file_buf(acc.target, "out", 10))

    with Copier() as acc:
        acc.once(send)
    assert contents("out") == data


def test_a_new_file_with_a_deleted_inputs_inode_is_not_read_in_its_place(one_open_path):
    make("in", LARGE)
    make("other", LARGE)

    def tie():
        acc.file_buf(acc.source, "in")
        source = acc.file_buf(acc.source, "other")
        _take_over_inode("in", "in", noise(LARGE, 1))
        return source

    with Copier() as acc, pytest.raises(OSError, match="replaced") as caught:
        acc.load(tie)
    assert (caught.value.errno, caught.value.filename) == (errno.ESTALE, "in")


@pytest.mark.parametrize("generations", [True, False])
def test_inputs_and_outputs_may_be_deleted_as_the_run_goes(generations, monkeypatch, one_open_path):
    if not generations:
        monkeypatch.setattr(inspecting, "_FS_IOC_GETVERSION", 0)
    seen = []

    def send(i):
        make(f"in{i}", 10, i)
        acc.set_handle(i)
        acc.send_copy(f"in{i}", f"out{i}")

    def receive():
        seen.append(contents(f"out{acc.get_handle()}"))
        os.remove(f"in{acc.get_handle()}")
        os.remove(f"out{acc.get_handle()}")

    with Copier(depth=1) as acc:
        acc.run(range(20), send, receive)
    assert seen == [noise(10, i) for i in range(20)]


@pytest.mark.parametrize("mode", [vpp.h2c, vpp.p2p])
def test_a_path_means_the_file_that_it_names_at_the_call(device, mode):
    chunks = [noise(LARGE + i, i) for i in range(3)]
    steps = iter([lambda: os.rename("out", "first"), lambda: os.remove("out"), lambda: None])
    with Copier(device, mode, depth=1) as acc:
        acc.append("out", chunks, lambda: next(steps)())
    assert [contents("first"), contents("out")] == [chunks[0], chunks[2]]


def test_a_tied_output_follows_its_file_through_a_rename(acc):
    make("out", 2 * LARGE)
    data = noise(LARGE, 1)

    def send():
        target = acc.file_buf(acc.target, "out", LARGE)
        os.rename("out", "moved")
        Path("out").write_bytes(b"a stranger")
        acc.compute(acc.upload(data), target)

    acc.once(send)
    assert [contents("moved"), contents("out")] == [data, b"a stranger"]


@pytest.mark.parametrize("replaced", [True, False])
def test_a_closed_output_that_has_gone_is_an_error_and_harms_no_other_file(replaced, one_open_path):
    def send():
        acc.file_buf(acc.target, "out", 1)
        target = acc.file_buf(acc.target, "other", 1)
        os.rename("out", "moved")
        if replaced:
            Path("out").write_bytes(b"a stranger")
        acc.compute(acc.upload(b"xy"), target)

    with Copier() as acc, pytest.raises(OSError, match="'out'"):
        acc.once(send)
    assert contents("out") == b"a stranger" if replaced else not Path("out").exists()


def test_a_run_that_ends_early_leaves_no_file_open(acc, folder):
    make("in", LARGE)

    def send(step):
        with open("in", "rb") as file:
            acc.send_copy(file, "out")
        step()

    with pytest.raises(ZeroDivisionError) as caught:
        acc.run([int, int, lambda: 1 / 0], send)
    assert caught.traceback, "which holds the send body's frames"
    assert not open_files_under(folder)
    acc.run([int, int, acc.cancel], send)
    assert not open_files_under(folder)
