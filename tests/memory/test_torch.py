"""PyTorch's tensors, in and out. The stand-in is invisible to it, so `cuda` needs a card."""

import numpy as np
import pytest

import vppacc as vpp
from tests.memory.kit import address, contents, in_use, numbers

CUDA = pytest.param("cuda", marks=pytest.mark.real_gpu)
everywhere = pytest.mark.parametrize("device", ["cpu", "emu", CUDA])
on_a_card = pytest.mark.parametrize("device", [CUDA])
COUNT = 1 << 24
DELAY_CYCLES = 200_000_000  # about a tenth of a second: a missing wait would show


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


def place(dev):
    return dev.name if dev.kind == "cuda" else "cpu"


@everywhere
def test_a_tensor_is_the_same_memory_and_outlives_the_buffer(torch, dev):
    with dev.upload(numbers(4), stream=dev.create_stream()) as buffer:
        tensor = torch.from_dlpack(buffer)
        tensor += 1
        assert (tensor.data_ptr(), contents(buffer)) == (address(buffer), [1, 2, 3, 4])
    assert in_use(dev)
    del tensor
    assert not in_use(dev)


@everywhere
def test_a_tensor_is_borrowed_copied_and_written(torch, dev):
    tensor = torch.arange(4, dtype=torch.int32, device=place(dev))
    assert address(dev.borrow(tensor)) == tensor.data_ptr()
    assert contents(dev.upload(tensor[::2])) == [0, 2]
    buffer = dev.allocate(4, np.int32)
    with vpp.BufferWriter(buffer) as writer:
        writer.write(tensor * 2)
    buffer.copy_to(tensor)
    assert tensor.tolist() == [0, 2, 4, 6]


def slowly_filled(torch, dev, value):
    tensor = torch.zeros(COUNT, dtype=torch.int32, device=place(dev))
    torch.cuda._sleep(DELAY_CYCLES)
    return tensor.fill_(value)


@on_a_card
def test_a_tensor_comes_in_from_a_side_stream(torch, dev):
    for value in (1, 2, 3):  # the first round's allocations may synchronise
        with torch.cuda.stream(torch.cuda.Stream()):
            buffer = dev.borrow(slowly_filled(torch, dev, value))
        copy = dev.upload(buffer, stream=dev.create_stream())
        assert (copy.to_numpy() == value).all()


@on_a_card
def test_a_tensor_goes_out_to_a_side_stream(torch, dev):
    ours, side = dev.create_stream(), torch.cuda.Stream()
    for value in (1, 2, 3):
        buffer = dev.upload(np.zeros(COUNT, np.int32))
        with ours:
            buffer.copy_from(slowly_filled(torch, dev, value), stream=ours)
        with torch.cuda.stream(side):
            assert (torch.from_dlpack(buffer) == value).all().item()


@on_a_card
def test_a_side_stream_is_a_foreign_stream(torch, dev):
    side, landing = torch.cuda.Stream(), dev.allocate_pinned(COUNT, np.int32)
    buffer = dev.allocate(COUNT, np.int32)
    for value in (1, 2, 3):
        with torch.cuda.stream(side):
            torch.from_dlpack(buffer).copy_(slowly_filled(torch, dev, value))
        buffer.copy_to(landing, stream=dev.foreign_stream(side))
        assert (landing.array == value).all()


@on_a_card
def test_an_accelerator_takes_and_fills_tensors_of_a_side_stream(torch, dev):
    class Double(vpp.VPP_ACC):
        def kernel(self, src, dst):
            torch.cuda._sleep(DELAY_CYCLES)
            torch.mul(torch.from_dlpack(src), 2, out=torch.from_dlpack(dst))

    side, outputs = torch.cuda.Stream(), []

    def send(value):
        with torch.cuda.stream(side):
            outputs.append(torch.zeros(COUNT, dtype=torch.int32, device=place(dev)))
            acc.compute(*map(acc.user_buf, pools, (slowly_filled(torch, dev, value), outputs[-1])))

    with Double(dev) as acc:
        pools = [acc.create_bufpool(way, dtype=np.int32) for way in (vpp.input, vpp.output)]
        acc.send_each((1, 2, 3), send)
        acc.receive_all()
        acc.join()
    with torch.cuda.stream(side):
        assert [output.unique().tolist() for output in outputs] == [[2], [4], [6]]
