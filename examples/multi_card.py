"""Count the letters of many files on several devices at once.

Each compute unit adds to a histogram of its own, on its own device. Nothing comes back until the
run has ended, when the units' histograms are read once and added up.

    python examples/multi_card.py --device cuda:all FILE...
    python examples/multi_card.py --device emu:0,emu:1 FILE...
"""

import argparse
import os
import string
from collections.abc import Iterator
from typing import Any

import numpy as np

import vppacc as vpp

PIECE = 16 << 20


class Histogram(vpp.VPP_ACC):
    def setup(self) -> Any:
        return self.xp.zeros(256, np.int64)

    def kernel(self, text: Any) -> None:
        self.state += self.xp.bincount(text, minlength=256)


def pieces(paths: list[str]) -> Iterator[tuple[str, int, int]]:
    """A large file is cut up, so that it fits on a device and is shared among them."""
    for path in paths:
        size = os.path.getsize(path)
        for offset in range(0, size, PIECE):
            yield path, min(PIECE, size - offset), offset


def main(paths: list[str], device: str | None) -> None:
    with Histogram(device) as acc:
        pool = acc.create_bufpool(vpp.input, vpp.h2c)
        acc.send_each(pieces(paths), lambda piece: acc.compute(acc.file_buf(pool, *piece)))
        acc.receive_all()
        acc.join()
        counts = np.sum([state.tolist() for state in acc.states()], axis=0)

    for letter in string.ascii_lowercase:
        print(letter, counts[ord(letter)] + counts[ord(letter.upper())])
    print(f"{counts.sum():,} bytes on", ", ".join(device.name for device in acc.devices))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Count the letters of many files.")
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--device", help="names joined by commas, or cuda:all")
    arguments = parser.parse_args()
    main(arguments.files, arguments.device)
