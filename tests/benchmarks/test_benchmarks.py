"""Every benchmark runs at toy size, so that it is known to work. No figure is judged."""

import math

import pytest

from tests.benchmarks import link, map_arrays, reduce_file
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


@pytest.mark.skipif(not HAS_CUPY, reason="needs CuPy")
@pytest.mark.parametrize(
    ("name", "accelerator", "wrong_kernel"),
    [
        ("link", link.PassThrough, lambda self, src, dst: dst.fill(1)),
        ("map_arrays", map_arrays.Invert, lambda self, batch: batch + 1),
        ("reduce_file", reduce_file.Total, lambda self, batch: reduce_file.total(batch[8:])),
    ],
    ids=["link", "map_arrays", "reduce_file"],
)
def test_a_wrong_result_gives_no_figure(name, accelerator, wrong_kernel, tmp_path, monkeypatch):
    monkeypatch.setattr(accelerator, "kernel", wrong_kernel)
    with pytest.raises(AssertionError, match="ours gave a wrong result"):
        next(BENCHMARKS[name](Bench(tmp_path, toy=True)))
