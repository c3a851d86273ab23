"""An output path is emptied header and all, which is worth a warning."""

import os
import warnings

import pytest

import vppacc as vpp
from tests.files.kit import contents, make

pytestmark = pytest.mark.filterwarnings("error:The header of")

HEADER = 128


@pytest.fixture(params=["file_buf", "sync_output_to_file"])
def write(request, acc):
    """Writes "ab" after the header, once for each file and further on each time, in one run."""

    def send(file, offset, header):
        def sync(target):
            acc.sync_output_to_file(target, file, 2, offset, header_bytes=header)

        if request.param == "file_buf":
            target = acc.file_buf(acc.target, file, 2, offset, header_bytes=header)
            acc.compute(acc.upload(b"ab"), target)
        else:
            acc.send_sync(b"ab", sync)

    def run(*files, header=HEADER):
        acc.run(range(len(files)), lambda i: send(files[i], 2 * i, header))

    return run


def test_a_header_that_is_lost_gets_one_warning_for_each_file_in_each_run(write):
    make("a", 1000)
    make("b", 1)
    os.link("a", "alias")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match='"r\\+b"') as caught:
            write("a", "a", "alias", "b")
        assert [str(each.message).split("'")[1] for each in caught] == ["a", "b"]
        assert {each.filename for each in caught} == {__file__}
        assert contents("a") == bytes(HEADER) + b"ababab"


def test_as_an_error_the_warning_leaves_the_file_whole(write):
    data = make("out", 1000)
    with pytest.raises(RuntimeWarning, match="'out'"):
        write("out", "out", "out")
    assert contents("out") == data
    with warnings.catch_warnings(action="ignore"):
        write("out")
    assert contents("out") == bytes(HEADER) + b"ab"


def test_an_open_file_keeps_its_header(write):
    data = make("out", HEADER + 2)
    with open("out", "r+b") as file:
        write(file)
    assert contents("out") == data[:HEADER] + b"ab"


def test_there_is_no_warning_where_no_header_is_lost(write):
    make("empty", 0)
    make("headless", 1000)
    write("new", "new", "empty", os.devnull)
    write("headless", header=0)
    assert contents("new") == bytes(HEADER) + b"abab"
    assert contents("empty") == bytes(HEADER + 4) + b"ab"
    assert contents("headless") == b"ab"


def test_a_run_that_writes_its_own_header_first_gets_no_warning(acc):
    make("out", 1000)

    def send():
        acc.file_buf(acc.target, "out", 4)
        acc.compute(acc.upload(b"headab"), acc.file_buf(acc.target, "out", 2, header_bytes=4))

    acc.once(send)
    assert contents("out") == b"headab"


def test_an_output_that_is_an_input_gets_only_its_error(acc):
    data = make("in", 1000)

    def send():
        acc.file_buf(acc.source, "in", header_bytes=HEADER)
        acc.file_buf(acc.target, "in", 2, header_bytes=HEADER)

    with pytest.raises(vpp.UsageError, match="both an input and an output"):
        acc.once(send)
    assert contents("in") == data
