"""Turning what a user writes, such as "cuda:1", into the process's one object for that device."""

from __future__ import annotations

import functools
import os
import re
import warnings
from collections.abc import Iterable
from typing import TypeAlias

from vppacc._backends import discovery
from vppacc._errors import DeviceError
from vppacc._memory.device import Device, open_device

DeviceSpec: TypeAlias = str | Device | Iterable[str | Device] | None

_ALL_GPUS = "cuda:all"


@functools.cache
def _automatic() -> str:
    try:
        if discovery.gpu_is_plausible() and discovery.gpu_count():
            return get_device("cuda").name
    except DeviceError as error:
        if discovery.has_nvidia_driver():
            warnings.warn(f"vppacc runs on the CPU: {error}", RuntimeWarning, stacklevel=2)
    return "cpu"


def get_device(spec: str | Device | None = None) -> Device:
    """Open `"auto"`, `"cpu"`, `"emu"`, `"emu:N"`, `"cuda"` or `"cuda:N"`.

    `None` is the first device that `VPPACC_DEVICE` names, else `"auto"`: the first GPU, or the CPU.
    """
    if isinstance(spec, Device):
        return spec
    if spec is None:
        return get_devices(None)[0]
    if not isinstance(spec, str):
        raise TypeError(f"A device is a name or a Device, not {type(spec).__name__}.")
    if spec == "auto":
        return get_device(_automatic())
    if spec == "cpu":
        return open_device("cpu", 0)
    if match := re.fullmatch(r"(cuda|emu)(?::([0-9]+))?", spec):
        return open_device(match[1], int(match[2] or 0))
    raise ValueError(f"There is no device {spec!r}. Use auto, cpu, emu, emu:N, cuda or cuda:N.")


def get_devices(spec: DeviceSpec = None) -> list[Device]:
    """Open one device or several: a list, names joined by commas, or `"cuda:all"` for every GPU."""
    if spec is None:
        spec = os.environ.get("VPPACC_DEVICE") or "auto"
    if isinstance(spec, str):
        spec = [name.strip() for name in spec.split(",")]
    found: list[Device] = []
    for item in spec if isinstance(spec, Iterable) else [spec]:
        if item == _ALL_GPUS:
            # With no GPU, opening the first one gives the reason.
            found += [open_device("cuda", index) for index in range(discovery.gpu_count() or 1)]
        else:
            found.append(get_device(item))
    if not found:
        raise ValueError("The list of devices is empty. Name at least one.")
    if len(set(found)) < len(found):
        raise ValueError("A device is listed twice. List it once, and raise ncu for more jobs.")
    return found


def devices() -> list[Device]:
    """The usable GPUs, then `cpu` and `emu`. `get_device("cuda")` says why a GPU is missing."""
    try:
        gpus = get_devices(_ALL_GPUS)
    except DeviceError:
        gpus = []
    return [*gpus, get_device("cpu"), get_device("emu")]
