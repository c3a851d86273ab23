"""Property tests for your own accelerators. Needs the extra `testing`, which is Hypothesis."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.extra.numpy import arrays
from numpy.typing import DTypeLike, NDArray

import vppacc as vpp

__all__ = ["Schedule", "batches", "check", "schedules"]

_Accelerator = TypeVar("_Accelerator", bound=vpp.VPP_ACC)

_MOST_UNITS = 4
_MOST_BATCHES = 8
_MOST_VALUES = 32
_PAUSES_S = (0.0, 0.0002, 0.001)
_PAUSED_LINES = 16  # of each job, so that a kernel with a long loop still ends soon


def batches(
    dtype: DTypeLike = np.uint8,
    *,
    min_size: int = 0,
    max_size: int = 5000,
    elements: st.SearchStrategy[Any] | None = None,
) -> st.SearchStrategy[NDArray[Any]]:
    """Return a Hypothesis strategy for one-dimensional arrays.

    Their sizes are often next to a power of two, where kernels tend to go wrong.

    Args:
        dtype: The type of the items.
        min_size: The fewest items in an array.
        max_size: The most items in an array.
        elements: A strategy for the values. By default they are anything but subnormal floats,
            which a GPU takes for zero.

    Raises:
        ValueError: `min_size` is negative, or more than `max_size`.
    """
    if not 0 <= min_size <= max_size:
        raise ValueError(f"No size is from {min_size} to {max_size}. Pass 0 <= min <= max.")
    powers = (1 << bits for bits in range(max_size.bit_length() + 1))
    edges = {min_size, max_size, *(power + step for power in powers for step in (-1, 0, 1))}
    sizes = st.integers(min_size, max_size) | st.sampled_from(
        sorted(size for size in edges if min_size <= size <= max_size)
    )
    values = arrays(
        np.dtype(dtype),
        st.integers(1, _MOST_VALUES),
        elements={"allow_subnormal": False} if elements is None else elements,
        fill=st.nothing(),
    )
    # Hypothesis can draw few values, but a kernel needs them varied all along a large array.
    return st.builds(_scatter, values, sizes, st.integers(0, 255))


def _scatter(values: NDArray[Any], size: int, seed: int) -> NDArray[Any]:
    return np.random.default_rng(seed).choice(values, size)


@dataclass(frozen=True)
class Schedule:
    """One way for jobs to overlap. No result should depend on it.

    Attributes:
        ncu: The number of compute units.
        depth: The most iterations in flight.
        pauses: Times in seconds, which the jobs take in turn. A job sleeps that long between the
            first lines of its kernel, so that other units get to run.
    """

    ncu: int = 1
    depth: int = 1
    pauses: tuple[float, ...] = ()

    def build(self, accelerator: Callable[..., _Accelerator], device: Any = None) -> _Accelerator:
        """Make an accelerator that follows this schedule. The caller closes it.

        Args:
            accelerator: A subclass of `VPP_ACC`, or a `functools.partial` of one.
            device: The device to give to its constructor.
        """
        acc = accelerator(device=device, ncu=self.ncu, depth=self.depth)
        if any(self.pauses):
            kernel, pauses = acc.kernel, itertools.cycle(self.pauses)
            acc.kernel = lambda *args, **kwargs: _call_with_pauses(  # type: ignore[method-assign]
                partial(kernel, *args, **kwargs), next(pauses)
            )
        return acc


def _call_with_pauses(call: Callable[[], Any], pause: float) -> Any:
    """Call `call`, and sleep between its lines and those of what it calls in its own file."""
    if not pause:
        return call()
    own_file = None
    lines = itertools.count()

    def trace(frame: FrameType, event: str, _: object) -> Any:
        nonlocal own_file
        own_file = own_file or frame.f_code.co_filename
        if frame.f_code.co_filename != own_file:
            return None
        if event == "line" and next(lines) < _PAUSED_LINES:
            time.sleep(pause)
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(outer)
        time.sleep(pause)  # what the kernel returned has yet to be copied


def schedules(*, max_ncu: int = _MOST_UNITS, max_depth: int = 8) -> st.SearchStrategy[Schedule]:
    """Return a Hypothesis strategy for schedules, which shrink to one job at a time with no pause.

    Args:
        max_ncu: The most compute units.
        max_depth: The greatest depth.
    """
    pauses = st.lists(st.sampled_from(_PAUSES_S), max_size=4).map(tuple)
    return st.builds(Schedule, st.integers(1, max_ncu), st.integers(1, max_depth), pauses)


def check(
    accelerator: Callable[..., _Accelerator],
    reference: Callable[..., Any],
    inputs: st.SearchStrategy[Any],
    *,
    work: Callable[[_Accelerator, list[Any]], Iterable[Any]] | None = None,
    devices: Iterable[Any] | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    max_examples: int = 50,
) -> None:
    """Assert that an accelerator gives what a reference gives, on each device and any schedule.

    Args:
        accelerator: A subclass of `VPP_ACC`, or a `functools.partial` of one.
        reference: A plain function that takes one input's arguments and returns its result.
        inputs: A strategy that draws one batch, or a tuple of arguments.
        work: Called as `work(acc, inputs)` with a list of inputs, to give a result for each, in
            order. By default they go through `acc.map`.
        devices: The devices to test. By default, all of `vppacc.devices()`.
        rtol: The relative tolerance for floating-point results.
        atol: The absolute tolerance for floating-point results.
        max_examples: The most cases to draw for each device.

    Raises:
        AssertionError: A result differs, or `emu` gives an `EmulationWarning`. The case is shrunk
            first, and a note on the error names its device, schedule and inputs. An accelerator's
            own error gets the same note.
        ValueError: `devices` is empty.

    Example:
        >>> class Double(vpp.VPP_ACC):
        ...     def kernel(self, batch):
        ...         return batch * 2
        >>> check(Double, lambda batch: batch + batch, batches(np.int32), max_examples=5)
    """
    if isinstance(devices, str | vpp.Device):
        devices = [devices]
    devices = vpp.devices() if devices is None else list(devices)
    if not devices:
        raise ValueError("The list of devices is empty. Name at least one.")
    most_units = _most_units(accelerator)
    # A short search draws few distinct schedules, so each case also meets the most hostile one.
    crowded = Schedule(most_units, _MOST_BATCHES, _PAUSES_S[1:])

    def trial(device: Any, drawn_schedule: Schedule, drawn: list[Any]) -> None:
        expected = [reference(*_arguments(each)) for each in copy.deepcopy(drawn)]
        for schedule in drawn_schedule, crowded:
            try:
                with _failing_on_warnings(), schedule.build(accelerator, device) as acc:
                    actual = list((work or _map)(acc, copy.deepcopy(drawn)))
                _assert_same(actual, expected, "results", rtol, atol)
            except Exception as error:
                error.add_note(f"On {device}, with {schedule}, for the inputs {drawn}")
                raise

    runs = st.lists(inputs, min_size=1, max_size=_MOST_BATCHES)
    cases = st.tuples(schedules(max_ncu=most_units), runs)
    for device in devices:
        _search(partial(trial, device), cases, max_examples)


@contextlib.contextmanager
def _failing_on_warnings() -> Iterator[None]:
    """Turn what `emu` warns of, on any thread, into a failed assertion."""
    with warnings.catch_warnings(action="error", category=vpp.EmulationWarning):
        try:
            yield
        except vpp.EmulationWarning as warning:
            raise AssertionError(str(warning)) from warning


def _most_units(accelerator: Callable[..., vpp.VPP_ACC]) -> int:
    """Return the most units to try. A class that sets NCU may rely on having no more."""
    if isinstance(accelerator, partial):
        return accelerator.keywords.get("ncu") or _most_units(accelerator.func)
    if getattr(accelerator, "SEQUENTIAL", False):
        return 1
    return getattr(accelerator, "NCU", None) or _MOST_UNITS


def _arguments(drawn: Any) -> tuple[Any, ...]:
    return drawn if isinstance(drawn, tuple) else (drawn,)


def _map(acc: vpp.VPP_ACC, drawn: list[Any]) -> Iterable[Any]:
    return acc.map(*zip(*map(_arguments, drawn), strict=True))


def _search(trial: Callable[..., None], cases: st.SearchStrategy[Any], max_examples: int) -> None:
    last_failure = None

    @settings(
        max_examples=max_examples,
        phases=[Phase.generate, Phase.shrink],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(cases)
    def agrees_with_reference(case: tuple[Any, ...]) -> None:
        nonlocal last_failure
        try:
            trial(*case)
        except Exception as error:
            last_failure = error
            raise

    try:
        agrees_with_reference()
    except Flaky:
        if last_failure is None:
            raise
        last_failure.add_note("It does not fail every time: look for what jobs share.")
        raise last_failure from None


def _assert_same(actual: Any, expected: Any, where: str, rtol: float, atol: float) -> None:
    if not isinstance(expected, Mapping | tuple | list):
        _assert_same_array(actual, expected, where, rtol, atol)
        return
    if (has := _keys(actual)) != (keys := _keys(expected)):
        raise AssertionError(f"{where} has the keys {has}, but the reference gives {keys}")
    for key in keys:
        _assert_same(actual[key], expected[key], f"{where}[{key!r}]", rtol, atol)


def _keys(container: Any) -> list[Any]:
    if isinstance(container, Mapping):
        return sorted(container, key=repr)
    return list(range(len(container)))


def _assert_same_array(actual: Any, expected: Any, where: str, rtol: float, atol: float) -> None:
    if hasattr(actual, "__cuda_array_interface__"):  # it was marked with `on_device`
        actual = actual.cpu() if hasattr(actual, "cpu") else actual.get()
    ours, theirs = np.asarray(actual), np.asarray(expected)
    has_dtype = isinstance(expected, np.ndarray | np.generic)
    if ours.shape != theirs.shape or (has_dtype and ours.dtype != theirs.dtype):
        raise AssertionError(
            f"{where} is {ours.dtype} of shape {ours.shape}, "
            f"but the reference gives {theirs.dtype} of shape {theirs.shape}"
        )
    message = f"{where} differs from the reference"
    if isinstance(expected, bytes | str):  # NumPy would ignore zeros at the end
        np.testing.assert_equal(actual, expected, err_msg=message)
    elif (rtol or atol) and theirs.dtype.kind in "fc":
        np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=message)
    else:
        np.testing.assert_array_equal(ours, theirs, err_msg=message)
