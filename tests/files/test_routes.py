"""Which route a file takes, what `stats()` says of it, and demanding one."""

import errno
import fcntl
import os
import threading

import pytest

import vppacc as vpp
from tests.files.kit import BLOCK, LARGE, Copier, contents, make, noise
from tests.support import run_python
from vppacc._files import gds
from vppacc._files.moving import PIECE

pytestmark = pytest.mark.usefixtures("needs_direct_io")


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture(params=["open", "transfer"])
def refusing(request, monkeypatch):
    """Files named `refusing` lie on a file system that refuses O_DIRECT, early or late."""

    def refuse(link):
        if os.path.realpath(link).endswith("/refusing"):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    def checked_open(path, flags, *args, real=os.open):
        if flags & os.O_DIRECT:
            refuse(path)
        return real(path, flags, *args)

    def checked(real):
        def transfer(fd, *args):
            if is_direct(fd):
                refuse(f"/proc/self/fd/{fd}")
            return real(fd, *args)

        return transfer

    if request.param == "open":
        monkeypatch.setattr(os, "open", checked_open)
    else:
        monkeypatch.setattr(os, "preadv", checked(os.preadv))
        monkeypatch.setattr(os, "pwrite", checked(os.pwrite))


def test_whole_blocks_take_the_best_route_and_edges_the_plain_one(acc):
    size, edges = PIECE + LARGE + 10, BLOCK + 10
    expected = {"plain": size}
    if acc.route != "plain":
        expected = {"plain": edges, acc.route: size - edges}
    acc.write("file", noise(size), 3)
    assert acc.stats().routes == expected
    acc.read("file", file_offset=3)
    assert acc.stats().routes == expected


def test_appends_go_direct_though_memory_and_file_are_out_of_step(acc):
    acc.append("out", [noise(LARGE + 1)] * 3)
    assert acc.stats().routes[acc.route] >= 3 * (LARGE - BLOCK)


def test_the_direct_route_is_o_direct_and_a_write_reads_nothing(monkeypatch):
    writes = []
    pwrite = os.pwrite

    def noting(fd, data, offset):
        writes.append((is_direct(fd), offset, len(data)))
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", noting)
    monkeypatch.delattr(os, "pread")
    monkeypatch.delattr(os, "preadv")
    with Copier() as acc:
        acc.write("out", noise(LARGE), 1)
    assert writes == [(False, 1, BLOCK - 1), (True, BLOCK, LARGE - BLOCK), (False, LARGE, 1)]


def test_several_reads_of_one_range_are_in_flight_at_once(monkeypatch):
    with open("in", "wb") as file:
        file.truncate(4 * PIECE)
    together = threading.Barrier(4, timeout=30)
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: (together.wait(), preadv(*args))[1])
    with Copier() as acc:
        assert acc.read("in") == bytes(4 * PIECE)


def test_a_refusal_of_o_direct_falls_back_for_that_file_alone(acc, refusing):
    data = make("in", LARGE)
    for source, target in [("in", "refusing"), ("refusing", "out")]:
        acc.copy(source, target)
        assert contents(target) == data
        routes = acc.stats().routes
        assert routes[acc.route] == routes["plain"] == 2 * LARGE // len(routes)


def test_a_required_route_fails_rather_than_fall_back(device, refusing):
    make("refusing", LARGE)
    with Copier(device, require_route="direct") as acc:
        for attempt in (lambda: acc.read("refusing"), lambda: acc.write("refusing", noise(LARGE))):
            with pytest.raises(OSError, match=r"requires the direct route.*refused.*'refusing'"):
                attempt()


def test_a_required_route_is_taken_even_by_a_small_range(device):
    data = make("in", BLOCK + 1)
    with Copier(device, require_route="direct") as acc:
        acc.copy("in", "out")
        routes = dict(acc.stats().routes)
    assert (routes.pop("plain"), sum(routes.values()), contents("out")) == (2, 2 * BLOCK, data)


def test_a_route_that_cannot_be_had_is_refused_before_the_output_is_emptied():
    data = make("out", 10)
    with Copier("cpu", require_route="gds") as acc, pytest.raises(OSError, match="no GPU"):
        acc.write("out", b"x")
    assert contents("out") == data
    with Copier(require_route="direct") as acc, pytest.raises(OSError, match="pipe or a device"):
        acc.append(os.devnull, [b"x"])


@pytest.mark.parametrize(("mode", "route"), [(vpp.h2c, "direct"), (None, "gds"), (vpp.p2p, True)])
def test_only_a_p2p_pool_can_require_a_route_and_only_a_real_one(mode, route):
    with Copier() as acc, pytest.raises(ValueError, match="route"):
        acc.create_bufpool(vpp.input, mode, require_route=route)


def copy_on_the_gpu(device="cuda", **options):
    data = make("in", LARGE + 1)
    with Copier(device, **options) as acc:
        acc.copy("in", "out")
        assert contents("out") == data
        return acc.stats()


def test_gds_sends_only_edges_through_the_host(cufile):
    stats = copy_on_the_gpu(require_route="gds")
    assert stats.routes == {"gds": 2 * LARGE, "plain": 2}
    assert (stats.bytes_to_device, stats.bytes_to_host) == (1, 1)


def test_gds_has_the_memorys_device_current(cufile, gpu):
    assert copy_on_the_gpu("cuda:1").routes["gds"] == 2 * LARGE


def test_gds_carries_on_after_a_short_transfer(cufile):
    cufile.most_bytes = 3 * BLOCK
    assert copy_on_the_gpu().routes["gds"] == 2 * LARGE


@pytest.mark.parametrize("blocks", [0, 3, 23])
def test_gds_that_fails_midway_hands_the_rest_to_the_host(cufile, blocks):
    cufile.most_bytes, cufile.transfers_left = BLOCK, blocks
    routes = copy_on_the_gpu().routes
    assert (routes.get("gds", 0), routes["direct"]) == (blocks * BLOCK, (40 - blocks) * BLOCK)


NO_COUNTS = {
    -5030: "INTERNAL_ERROR",
    -4096: "4096",
    0: "reported 0 bytes",
    LARGE + BLOCK: "bytes for a transfer of",
    None: "reports no count",
}


@pytest.mark.parametrize("returned", NO_COUNTS)
def test_a_write_that_returns_no_count_is_repeated_and_stays_in_its_range(cufile, returned):
    before, data = make("out", 4 * LARGE), noise(LARGE)[::-1]
    cufile.returns["write"] = [returned]
    with Copier("cuda") as acc, open("out", "r+b") as file:
        acc.write(file, data, 2 * BLOCK)
        assert acc.stats().routes == {"direct": LARGE}
    assert contents("out") == before[: 2 * BLOCK] + data + before[2 * BLOCK + LARGE :]


@pytest.mark.parametrize("returned", NO_COUNTS)
def test_a_read_that_returns_no_count_is_repeated(cufile, returned):
    cufile.returns["read"] = [returned]
    assert copy_on_the_gpu().routes == {"direct": LARGE, "gds": LARGE, "plain": 2}


@pytest.mark.parametrize("call", ["read", "write"])
@pytest.mark.parametrize(("returned", "reason"), NO_COUNTS.items())
def test_where_gds_is_required_a_return_that_is_no_count_is_an_error(
    cufile, call, returned, reason
):
    cufile.returns[call] = [returned]
    with pytest.raises(OSError, match=f"requires the gds route.*{reason}"):
        copy_on_the_gpu(require_route="gds")


def test_a_library_that_cannot_leave_compatibility_mode_is_called_too_old(cufile):
    cufile.has_parameters = False
    assert copy_on_the_gpu().routes == {"direct": 2 * LARGE, "plain": 2}
    with pytest.raises(OSError, match=r"too old.*cuFileSetParameterBool.*CUDA 12\.9"):
        copy_on_the_gpu(require_route="gds")


def test_a_file_that_cufile_refuses_goes_direct_and_others_by_gds(cufile):
    make("in", 1)
    cufile.unsupported.add(os.stat("in").st_ino)
    assert copy_on_the_gpu().routes == {"direct": LARGE, "gds": LARGE, "plain": 2}
    with pytest.raises(OSError, match=r"requires the gds route.*IO_NOT_SUPPORTED.*'in'"):
        copy_on_the_gpu(require_route="gds")


@pytest.mark.parametrize("state", ["no driver", "opened by another", "forced", "old binding"])
def test_what_may_not_be_gds_is_never_reported_as_gds(cufile, state):
    flags = cufile.BoolConfigParameter
    cufile.has_driver = state != "no driver"
    cufile.is_open = state == "opened by another"
    cufile.parameters[flags.FORCE_COMPAT_MODE] = state == "forced"
    cufile.reports_counts = state != "old binding"
    assert copy_on_the_gpu().routes == {"direct": 2 * LARGE, "plain": 2}
    if state == "no driver":
        assert cufile.parameters[flags.PROPERTIES_ALLOW_COMPAT_MODE], "as other libraries expect"


def test_a_driver_that_another_library_opened_without_compatibility_mode_is_used(cufile):
    cufile.parameters[cufile.BoolConfigParameter.PROPERTIES_ALLOW_COMPAT_MODE] = False
    cufile.is_open = True
    assert "gds" in copy_on_the_gpu().routes


def test_without_the_kernel_driver_cufile_is_tried_only_on_demand(cufile, monkeypatch):
    monkeypatch.setattr(gds, "kernel_driver_is_loaded", lambda: False)
    assert "gds" not in copy_on_the_gpu().routes
    assert not cufile.is_open
    assert "gds" in copy_on_the_gpu(require_route="gds").routes


DEMAND_GDS = """
from tests.files.kit import LARGE, Copier
with Copier("cuda", require_route="gds") as acc:
    try:
        acc.write("out", bytes(LARGE))
        print(acc.stats().routes)
    except OSError as error:
        print(error)
"""


def test_the_real_binding_works_or_says_why_not_and_leaves_no_log():
    pytest.importorskip("cupy")
    outcome = run_python("-c", DEMAND_GDS).stdout
    assert "'gds': " in outcome or "requires the gds route, but" in outcome
    assert os.listdir() == ["out"]


@pytest.mark.real_gpu
def test_report_the_route_of_p2p_on_this_machine(capsys, folder):
    routes = dict(copy_on_the_gpu().routes)
    on_demand = run_python("-c", DEMAND_GDS).stdout.strip()
    with capsys.disabled():
        print(f"\np2p in {folder} took {routes}; with require_route='gds': {on_demand}")
    assert sum(routes.values()) == 2 * (LARGE + 1)
