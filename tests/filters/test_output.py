"""`atomic_output`: a file appears whole or not at all, on any file system."""

import errno
import os
import stat
import subprocess
from pathlib import Path

import pytest

from tests.filters.file_systems import FILE_SYSTEMS, imitate
from vppacc.filters import atomic_output


@pytest.fixture(autouse=True, params=FILE_SYSTEMS)
def file_system(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imitate(request.param, monkeypatch)
    descriptors = set(os.listdir("/proc/self/fd"))
    yield
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
    assert not list(tmp_path.rglob(".vppacc-*"))


def write(target, data=b"new", **options):
    with atomic_output(target, **options) as file:
        file.write(data)


@pytest.mark.parametrize("name", ["out", Path("out"), b"\xff\n", "x" * 255], ids=range(4))
def test_the_file_appears_when_the_block_ends(name):
    with atomic_output(name) as file:
        file.write(b"new")
        assert not os.path.exists(name)
    assert Path(os.fsdecode(name)).read_bytes() == b"new"


def test_an_old_file_is_replaced_only_on_request_and_only_at_the_end():
    write("out", b"old")
    with pytest.raises(FileExistsError, match=r"overwrite=True.*'out'"), atomic_output("out"):
        pytest.fail("the work began")
    with atomic_output("out", overwrite=True) as file:
        file.write(b"new")
        assert Path("out").read_bytes() == b"old"
    assert Path("out").read_bytes() == b"new"


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_failure_changes_nothing(name):
    write("old", b"old")
    with pytest.raises(KeyboardInterrupt), atomic_output(name, overwrite=True) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert os.listdir() == ["old"] and Path("old").read_bytes() == b"old"


def test_of_two_writers_the_first_to_finish_wins():
    with pytest.raises(FileExistsError), atomic_output("out") as slow:
        slow.write(b"slow")
        write("out", b"fast")
    assert Path("out").read_bytes() == b"fast"


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("was_regular", [False, True])
@pytest.mark.parametrize("make", [os.mkfifo, lambda name: os.symlink("elsewhere", name)])
def test_a_node_that_takes_the_name_meanwhile_stays(make, was_regular, overwrite):
    if was_regular and overwrite:
        write("out")
    with pytest.raises(OSError, match="'out'"), atomic_output("out", overwrite=overwrite):
        Path("out").unlink(missing_ok=True)
        make("out")
    assert not stat.S_ISREG(os.lstat("out").st_mode)


@pytest.mark.parametrize("dangling", [False, True])
def test_a_symbolic_link_stays_one(dangling):
    os.mkdir("folder")
    os.symlink("real", "folder/near")
    os.symlink("folder/near", "far")
    if not dangling:
        write("folder/real", b"old")
    write("far", overwrite=not dangling)
    assert os.path.islink("far") and os.path.islink("folder/near")
    assert Path("folder/real").read_bytes() == b"new"


def test_permissions_are_the_models_else_the_old_files_else_the_usual():
    Path("model").touch()
    write("out")
    assert os.stat("out").st_mode == os.stat("model").st_mode
    os.chmod("out", 0o640)
    write("out", overwrite=True)
    assert stat.S_IMODE(os.stat("out").st_mode) == 0o640
    os.chmod("model", 0o4604)
    os.utime("model", ns=(5, 7))
    with atomic_output("out", overwrite=True, like=os.stat("model")) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    assert (stat.S_IMODE(os.stat("out").st_mode), os.stat("out").st_mtime_ns) == (0o604, 7)


def test_a_change_of_folder_does_not_move_the_output(tmp_path):
    os.mkdir("other")
    with atomic_output("out"):
        os.chdir("other")
    assert (tmp_path / "out").exists() and not os.listdir()


def test_an_open_file_and_a_descriptors_name_are_written_in_place():
    with open("log", "wb", buffering=0) as log:
        write(log, b"one ")
        write(f"/proc/self/fd/{log.fileno()}", b"two ")
        log.write(b"three")
    assert Path("log").read_bytes() == b"one two three"


def test_a_link_to_another_processs_pipe_is_written_through():
    with subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        write(f"/proc/{child.pid}/fd/0")
        assert child.communicate()[0] == b"new"


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("", errno.ENOENT),
        ("absent/", errno.ENOENT),
        ("absent/out", errno.ENOENT),
        (".", errno.EISDIR),
        ("loop", errno.ELOOP),
        pytest.param("x" * 256, errno.ENAMETOOLONG, id="too long"),
    ],
)
def test_a_bad_name_is_refused_before_the_work(name, number):
    os.symlink("loop", "loop")
    with pytest.raises(OSError) as caught, atomic_output(name, overwrite=True):
        pytest.fail("the work began")
    assert (caught.value.errno, caught.value.filename) == (number, name)
