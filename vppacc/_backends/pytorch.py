"""PyTorch, if the program uses it. It is never imported here, since that takes seconds."""

from __future__ import annotations

import sys
from typing import Any

from vppacc._errors import DeviceError

_NOT_IN_CUPY = ("torch.float8", "torch.float4", "torch.complex32")


def module() -> Any:
    """`torch`, or `None`. It may lack its names, while another thread is still importing it."""
    return sys.modules.get("torch")


def cuda() -> Any:
    """`torch.cuda`, or `None`."""
    return getattr(sys.modules.get("torch"), "cuda", None)


def is_device(value: object) -> bool:
    return isinstance(value, getattr(module(), "device", ()))


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(module(), "Tensor", ()))


def detached(value: Any) -> Any:
    """The same memory. DLPack refuses a tensor for as long as that needs a gradient."""
    if not is_tensor(value):
        return value
    if str(value.dtype).startswith(_NOT_IN_CUPY):
        raise TypeError(
            f"No array holds {value.dtype}. Pass tensor.view(torch.uint8), and view it back."
        )
    return value.detach()


def values_of(value: Any) -> Any:
    """For a tensor, one whose memory holds its values, and which DLPack therefore takes.

    PyTorch puts off conjugating and negating, and only notes them in the tensor.
    """
    return value.detach().resolve_conj().resolve_neg() if is_tensor(value) else value


def require_cuda() -> None:
    if not cuda().is_available():
        raise DeviceError(
            "This PyTorch cannot put tensors on a GPU. Install its CUDA build, or use the "
            "device 'cpu'."
        )
