"""Batches come back equal through device memory, and through another process."""

import pyarrow as pa
import pytest

import vppacc as vpp
from tests.arrow.samples import assert_same, every_layout, generated, read_shared, streams_in
from tests.memory.kit import spawned
from tests.support import ROOT, run_python
from vppacc import arrow


@pytest.fixture(scope="module")
def there():
    with spawned() as call:
        yield call


@pytest.fixture(params=["generated", "integration"])
def batches(request):
    if request.param == "generated":
        return generated()
    streams = streams_in(request.getfixturevalue("data"))
    return [batch for stream in streams for batch in pa.ipc.open_stream(stream)]


def test_through_device_memory(device, batches):
    for batch in batches:
        with arrow.write_batch(batch, device) as buffer:
            found = arrow.read_batch(buffer)
        assert found.device is vpp.get_device(device)
        assert_same(found.to_pyarrow(), batch)


def test_through_a_spawned_process(device, batches, there):
    for batch in batches:
        with arrow.write_batch(batch, device) as buffer:
            [found] = pa.ipc.open_stream(there(read_shared, buffer.export_ipc()))
        assert_same(found, batch)


def test_what_is_written_is_a_standard_stream(device):
    buffer = arrow.write_batch(every_layout(), device)
    [found] = pa.ipc.open_stream(vpp.BufferReader(buffer))
    assert_same(found, every_layout())


def test_the_example_shares_a_batch(device):
    sharing, result = run_python(
        ROOT / "examples/share_batch.py", device=device
    ).stdout.splitlines()
    ours, numpys = result.removeprefix("revenue: ").split(" cents; NumPy says ")
    assert f"bytes on {vpp.get_device(device)}" in sharing
    assert ours == numpys != "0"
