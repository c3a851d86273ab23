"""Batches come back equal through device memory, and through another process."""

import pyarrow as pa
import pytest

import vppacc as vpp
from tests.arrow.samples import assert_same, every_layout, generated, read_shared, serialized
from tests.memory.kit import spawned
from tests.support import ROOT, run_python
from vppacc import arrow


@pytest.fixture(scope="module")
def there():
    with spawned() as call:
        yield call


def streams_in(data):
    streams = [path.read_bytes() for path in sorted((data / "arrow").glob("*.stream"))]
    assert streams
    return streams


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


def assert_read_in_place(device, stream, expected):
    found = arrow.read_batches(vpp.get_device(device).upload(stream))
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours.to_pyarrow(), theirs)


def test_the_streams_of_arrows_own_writer_are_read_in_place(device, data):
    for stream in streams_in(data):
        assert_read_in_place(device, stream, pa.ipc.open_stream(stream))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"opener": pa.ipc.new_file},
        {"use_legacy_format": True},
        {"metadata_version": pa.ipc.MetadataVersion.V4},
    ],
    ids=["stream", "file", "legacy", "version 4"],
)
def test_several_batches_of_each_format_are_read_in_place(device, options):
    batches = generated()[:3]
    assert_read_in_place(device, serialized(batches, **options), batches)


def test_a_dictionary_may_be_replaced_between_batches(device):
    batches = [pa.record_batch([pa.array([word]).dictionary_encode()], ["w"]) for word in "ab"]
    assert_read_in_place(device, serialized(batches), batches)


@pytest.mark.parametrize("around", [lambda s: s + b"slack", lambda s: s[:-8]])
def test_a_stream_needs_neither_to_fill_its_buffer_nor_an_end_mark(device, around):
    assert_read_in_place(device, around(serialized([every_layout()])), [every_layout()])


def test_the_example_shares_a_batch(device):
    sharing, result = run_python(
        ROOT / "examples/share_batch.py", device=device
    ).stdout.splitlines()
    ours, numpys = result.removeprefix("revenue: ").split(" cents; NumPy says ")
    assert f"bytes on {vpp.get_device(device)}" in sharing
    assert ours == numpys != "0"
