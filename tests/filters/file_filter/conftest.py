import pytest

from vppacc.filters.file_filter import FileFilter

BATCH_SIZE = 96 << 10  # three of the CUDA kernel's tiles, and enough for direct I/O


@pytest.fixture
def acc(device):
    with FileFilter(device, batch_size=BATCH_SIZE) as accelerator:
        yield accelerator
