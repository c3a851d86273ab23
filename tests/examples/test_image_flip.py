"""examples/image_flip.py gives what Pillow gives."""

import re
import sys

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")

from examples import image_flip  # noqa: E402

TRANSPOSITIONS = {
    "horizontal": Image.Transpose.FLIP_LEFT_RIGHT,
    "vertical": Image.Transpose.FLIP_TOP_BOTTOM,
    "both": Image.Transpose.ROTATE_180,
    "copy": None,
}
SIZES = [(1, 1), (1, 5), (5, 1), (2, 2), (33, 7), (257, 4)]
MODES = ["1", "L", "P", "LA", "RGBA", "CMYK", "LAB", "I", "I;16", "I;16B", "F"]


def noise(mode, size):
    nbytes = len(Image.new(mode, size).tobytes())
    image = Image.frombytes(mode, size, np.random.default_rng(0).bytes(nbytes))
    if mode == "P":
        image.putpalette(np.random.default_rng(1).bytes(768))
    return image


def pillows(image, flip):
    return image if flip == "copy" else image.transpose(TRANSPOSITIONS[flip])


def run_main(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["image_flip.py", *map(str, args)])
    image_flip.main()


@pytest.mark.parametrize("flip", TRANSPOSITIONS)
def test_results_equal_pillows(device, flip):
    images = [noise("RGB", size) for size in SIZES] + [noise(mode, (9, 4)) for mode in MODES]
    with image_flip.Flip(device) as acc:
        for split in ("planes", "bands"):
            results = []
            image_flip.flip_all(acc, images, flip, split, results.append)
            assert results == [pillows(image, flip) for image in images]


def test_it_saves_files_and_prints_the_device_and_each_time(device, tmp_path, monkeypatch, capsys):
    image = noise("RGB", (33, 7))
    image.save(tmp_path / "a.png")
    run_main(monkeypatch, tmp_path / "a.png", "-o", tmp_path / "out", "--device", device)
    for flip in TRANSPOSITIONS:
        assert image_flip.load(tmp_path / f"out/a-{flip}.png") == pillows(image, flip)
    printed = capsys.readouterr().out
    assert re.match(rf"{device}.*processors.*MiB", printed)
    assert "both: 3 jobs" in printed
    timed = ["kernel"] if device == "cpu" else ["upload", "kernel", "download"]
    assert re.findall(r"(\w+) +[\d.]+ ms +[\d.]+ GB/s", printed) == timed * 4


def test_it_draws_its_own_image_and_replaces_no_file(tmp_path, monkeypatch):
    run_main(monkeypatch, "--flip", "both", "-o", tmp_path)
    assert image_flip.load(tmp_path / "sample-both.png").width % 2
    with pytest.raises(SystemExit, match="exists"):
        run_main(monkeypatch, "--flip", "both", "-o", tmp_path)


def test_a_file_that_is_no_image_is_named(monkeypatch):
    with pytest.raises(SystemExit, match="test_image_flip"):
        run_main(monkeypatch, __file__)
