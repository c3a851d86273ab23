"""Flip images with CUDA C++ kernels, and see what each step across the link costs.

An image is one iteration. Its colour planes, or bands of its rows, are that iteration's jobs,
which run at once on several compute units. Needs Pillow.

    python examples/image_flip.py                      # draws an image of its own
    python examples/image_flip.py photo.jpg --flip horizontal --split bands -o flipped/
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import vppacc as vpp
from vppacc.filters import atomic_output

SOURCE = """
template <bool HORIZONTAL, bool VERTICAL>
__global__ void flip(const unsigned char* src, unsigned char* dst,
                     size_t width, size_t pixel_bytes) {
  size_t y = blockIdx.x, height = gridDim.x;  // a block for each row
  for (size_t x = threadIdx.x; x < width; x += blockDim.x) {
    size_t from = (VERTICAL ? height - 1 - y : y) * width + (HORIZONTAL ? width - 1 - x : x);
    size_t to = y * width + x;
    for (size_t i = 0; i < pixel_bytes; ++i)
      dst[to * pixel_bytes + i] = src[from * pixel_bytes + i];
  }
}
"""
KERNELS = {
    "horizontal": vpp.Kernel(SOURCE, "flip<true, false>"),
    "vertical": vpp.Kernel(SOURCE, "flip<false, true>"),
    "both": vpp.Kernel(SOURCE, "flip<true, true>"),
    "copy": vpp.Kernel(SOURCE, "flip<false, false>"),
}
BLOCK = 128
BANDS = 3


class Flip(vpp.VPP_ACC):
    NCU = 3

    def kernel(self, flip: str, src: Any, dst: Any) -> None:
        height, width, pixel_bytes = src.shape
        KERNELS[flip](height, BLOCK, (src, dst, width, pixel_bytes))


def flip_all(
    acc: Flip,
    images: Iterable[Image.Image],
    flip: str,
    split: str,
    deliver: Callable[[Image.Image], object],
) -> None:
    """Call `deliver` with each image, flipped, in order."""
    src_pool, dst_pool = acc.create_bufpool(vpp.input), acc.create_bufpool(vpp.output)

    def send(image: Image.Image) -> None:
        pixels = pixels_of(image)
        height, width, channels = pixels.shape
        if split == "planes":  # stacked, so that each is a range of rows
            pixels = pixels.transpose(2, 0, 1).reshape(channels * height, width, 1)
            edges = [plane * height for plane in range(channels + 1)]
        else:
            edges = [band * height // BANDS for band in range(BANDS + 1)]
        src, dst = acc.user_buf(src_pool, pixels), acc.alloc_buf(dst_pool, pixels.shape)
        for top, bottom in itertools.pairwise(edges):
            if split == "bands" and flip in ("vertical", "both"):
                acc.compute(flip, src[top:bottom], dst[height - bottom : height - top])
            else:
                acc.compute(flip, src[top:bottom], dst[top:bottom])
        acc.set_handle(image)

    def receive() -> None:
        image, pixels = acc.get_handle(), acc.get_buf(dst_pool)
        if split == "planes":
            pixels = pixels.reshape(-1, image.height, image.width).transpose(1, 2, 0)
        deliver(with_pixels(image, pixels))

    acc.send_each(images, send)
    acc.receive_all(receive)
    acc.join()


def pixels_of(image: Image.Image) -> NDArray[np.uint8]:
    """Rows of pixels of bytes, whatever the image's mode."""
    return np.asarray(image).view(np.uint8).reshape(image.height, image.width, -1)


def with_pixels(image: Image.Image, pixels: NDArray[np.uint8]) -> Image.Image:
    result = image.copy()  # keeps the palette
    result.frombytes(pixels.tobytes(), "raw", "1;8" if image.mode == "1" else image.mode)
    return result


def describe(device: vpp.Device) -> str:
    facts = [device.model, f"{device.processors} processors", f"{device.total_memory >> 20:,} MiB"]
    if device.compute_capability:
        facts.append("compute capability {}.{}".format(*device.compute_capability))
    return f"{device}: {', '.join(facts)}"


def timings(stats: vpp.Stats, image_bytes: int) -> Iterator[str]:
    """A kernel reads each byte and writes it, so it moves twice what a copy does."""
    moved = {
        "upload": stats.bytes_to_device,
        "kernel": 2 * image_bytes,
        "download": stats.bytes_to_host,
    }
    for stage, nbytes in moved.items():
        if seconds := stats.stages[stage].seconds:
            yield f"  {stage:<9}{seconds * 1e3:>10.3f} ms{nbytes / seconds / 1e9:>9.2f} GB/s"
        else:
            yield f"  {stage:<9}      none: host and device share their memory"


def sample_image() -> Image.Image:
    size = 1921, 1080
    planes = (Image.effect_mandelbrot(size, (-2.1, -0.4, 0.7, 1.2), n) for n in (12, 24, 48))
    return Image.merge("RGB", list(planes))


def load(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.copy()


def run(acc: Flip, paths: list[Path], flip: str, split: str, folder: Path | None) -> None:
    names, sizes = iter(paths or [Path("sample.png")]), []

    def deliver(image: Image.Image) -> None:
        name = next(names)
        sizes.append(pixels_of(image).nbytes)
        if folder:
            with atomic_output(folder / f"{name.stem}-{flip}{name.suffix}") as file:
                image.save(file)

    # A kernel is compiled at its first launch, which is not what we want to time.
    flip_all(acc, [Image.new("L", (1, 1))] * len(acc.devices), flip, split, lambda image: None)
    flip_all(acc, map(load, paths) if paths else [sample_image()], flip, split, deliver)
    stats = acc.stats()
    print(f"{flip}: {stats.jobs} jobs, {sum(sizes) / 1e6:,.1f} MB")
    print(*timings(stats, sum(sizes)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Flip images with CUDA C++ kernels.")
    parser.add_argument("images", nargs="*", type=Path, metavar="IMAGE")
    parser.add_argument("--flip", choices=KERNELS, help="default: each in turn")
    parser.add_argument("--split", choices=("planes", "bands"), default="planes")
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="save the results")
    parser.add_argument("--device")
    args = parser.parse_args()
    try:
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
        with Flip(args.device) as acc:
            print(*map(describe, acc.devices), sep="\n")
            for flip in [args.flip] if args.flip else KERNELS:
                run(acc, args.images, flip, args.split, args.output)
    except (OSError, ValueError, vpp.Error) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
