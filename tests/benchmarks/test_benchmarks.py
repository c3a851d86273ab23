"""Every benchmark runs at toy size, so that it is known to work. No figure is judged."""

import math

import pytest

from tests.benchmarks.harness import Bench, Figure, Unavailable, all_benchmarks
from tests.support import HAS_CUPY

BENCHMARKS = all_benchmarks()


@pytest.mark.parametrize("name", BENCHMARKS)
def test_gives_figures_at_toy_size(name, tmp_path):
    if BENCHMARKS[name].needs_gpu and not HAS_CUPY:
        pytest.skip("needs CuPy")
    try:
        figures = list(BENCHMARKS[name](Bench(tmp_path, toy=True)))
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert figures
    assert all(math.isfinite(figure.value) for figure in figures)


def test_a_missed_target_is_named():
    assert str(Figure("speed", 1.5, at_least=2)) == "speed: 1.50x  [MISSED: >= 2]"
    assert str(Figure("peak", 80, "MiB", at_most=400)) == "peak: 80.00 MiB  [met: <= 400]"
