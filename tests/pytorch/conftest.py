"""PyTorch cannot see the stand-in, so its tensors are on a GPU only where there is a card."""

import pytest

from tests.runtime.kit import Caller
from tests.support import REAL_GPU


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if REAL_GPU and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture(params=["cpu", "emu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def torch_device(request):
    """The spec of each kind of device on which a kernel can use PyTorch."""
    return request.param


@pytest.fixture
def acc(torch, torch_device):
    with Caller(torch_device, ncu=2) as accelerator:
        yield accelerator
