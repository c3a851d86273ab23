"""A warm filter asks the system for nothing, though its batches vary in size."""

import pytest

from tests.filters.file_filter.conftest import BATCH_SIZE
from tests.filters.file_filter.samples import mixture, write_files
from vppacc.filters.file_filter import FileFilter


@pytest.fixture
def paths(tmp_path):
    sizes = [BATCH_SIZE // 4 + 5000, 300, 9000, 17_000, 0, 12, 20_000]
    return write_files(tmp_path, [mixture("i4", size) for size in sizes])


def test_a_long_run_allocates_no_more_than_a_short_one(device, paths, tmp_path):
    # At a depth of 1, the buffers alive at once do not depend on timing.
    with FileFilter(device, batch_size=BATCH_SIZE, depth=1) as acc:
        acc.filter(paths, tmp_path / "short")
        acc.filter(paths * 4, tmp_path / "long")
        assert acc.stats().system_allocations == 0


def test_nothing_stalls_the_card(gpu, paths, tmp_path):
    with FileFilter("cuda", batch_size=BATCH_SIZE, depth=1, ncu=1) as acc:
        acc.filter(paths, tmp_path / "warm")
        with gpu.record() as log:
            acc.filter(paths, tmp_path / "out")
        assert len(log.kernels) == acc.stats().jobs > 3
    [start] = log.stalls
    assert start.kind == "record"  # which orders the run after its caller's stream
