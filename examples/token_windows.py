"""Train a small PyTorch model on random windows of a token file, which may be of any size.

Each batch is a `Loadable`: its windows are read on other threads, straight into pinned memory, and
cross the link while the model trains on earlier ones. Any file will do, with its bytes as tokens.

    python examples/token_windows.py FILE --steps 20
    python examples/token_windows.py tokens.bin --dtype uint16 --vocabulary 50257
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import vppacc as vpp

ROWS, LENGTH, WIDTH = 32, 64, 32


class Windows(vpp.Loadable):
    """Runs of tokens that start at `starts`. They unpack to the inputs, and the tokens after."""

    def __init__(self, descriptor: int, dtype: np.dtype[Any], starts: list[int]) -> None:
        self.descriptor, self.dtype, self.starts = descriptor, dtype, starts
        self.nbytes = len(starts) * (LENGTH + 1) * dtype.itemsize

    def load(self, memory: NDArray[np.uint8]) -> None:
        for row, start in zip(memory.reshape(len(self.starts), -1), self.starts, strict=True):
            if os.preadv(self.descriptor, [row.data], start * self.dtype.itemsize) < row.size:
                raise OSError("The token file has shrunk while it was being read.")

    def unpack(self, data: Any, acc: vpp.VPP_ACC) -> tuple[Any, Any]:
        # The tokens cross the link at their own width, and are widened on the device.
        tokens = data.view(self.dtype).reshape(len(self.starts), -1).astype(np.int64)
        windows = torch.from_dlpack(tokens)
        return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def random_windows(descriptor: int, dtype: np.dtype[Any], steps: int) -> Iterator[Windows]:
    count = os.fstat(descriptor).st_size // dtype.itemsize
    if count <= LENGTH:
        raise SystemExit(f"The file has {count} tokens. Give one with more than {LENGTH}.")
    random = np.random.default_rng(0)
    for _ in range(steps):
        yield Windows(descriptor, dtype, random.integers(count - LENGTH, size=ROWS).tolist())


def train(path: str, dtype: str, vocabulary: int, steps: int, device: Any) -> list[float]:
    """Teach a model to guess each token from the one before it. Returns the loss at each step."""
    model = torch.nn.Sequential(
        torch.nn.Embedding(vocabulary, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, vocabulary)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    losses = []
    with open(path, "rb") as file:
        batches = random_windows(file.fileno(), np.dtype(dtype), steps)
        for inputs, targets in vpp.prefetch(batches, device):
            loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())  # `item` here would make the host wait for every step
    return [loss.item() for loss in losses]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small model on a file of tokens.")
    parser.add_argument("file")
    parser.add_argument("--dtype", default="uint8", choices=["uint8", "uint16", "uint32"])
    parser.add_argument("--vocabulary", type=int, default=256, help="one more than any token")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    where = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    history = train(args.file, args.dtype, args.vocabulary, args.steps, where)
    for step in range(0, len(history), max(1, len(history) // 10)):
        print(f"step {step}: loss {history[step]:.3f}")
