"""The example that feeds a model from a file of tokens."""

import numpy as np
import pytest

import vppacc as vpp
from tests.support import ROOT, run_python

TOKENS = np.arange(5000, dtype=np.uint16) % 300


@pytest.fixture
def example(torch):
    return pytest.importorskip("examples.token_windows")


@pytest.fixture
def path(tmp_path):
    TOKENS.tofile(tmp_path / "tokens")
    return tmp_path / "tokens"


def test_the_windows_are_the_files_tokens_up_to_its_last(example, torch_device, path):
    starts = [0, 7, len(TOKENS) - example.LENGTH - 1]
    with path.open("rb") as file:
        windows = [example.Windows(file.fileno(), TOKENS.dtype, s) for s in (starts, [4999])]
        fetched = vpp.prefetch(windows, torch_device)
        inputs, targets = next(fetched)
        with pytest.raises(OSError, match="shrunk"):
            next(fetched)
    assert inputs.tolist() == [TOKENS[s : s + example.LENGTH].tolist() for s in starts]
    assert targets.tolist() == [TOKENS[s + 1 : s + 1 + example.LENGTH].tolist() for s in starts]


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_the_model_learns(torch, example, kind, path):
    losses = example.train(path, "uint16", 300, 30, torch.device(kind))
    assert len(losses) == 30 and losses[-1] < losses[0] / 2


def test_as_a_script_it_refuses_a_short_file_in_one_line(torch, tmp_path):
    (tmp_path / "short").write_bytes(b"abc")
    script = ROOT / "examples/token_windows.py"
    done = run_python(script, tmp_path / "short", device="cpu", stand_in=False, check=False)
    assert done.stderr == "The file has 3 tokens. Give one with more than 64.\n"
