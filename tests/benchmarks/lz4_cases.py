"""LZ4 beyond one large file at level 1: small frames, holes, and the high levels."""

import io
import subprocess
from functools import partial

from tests.benchmarks.harness import ON_CPU, Figure, benchmark
from tests.benchmarks.lz4_speed import GIB, VPPACC, require_host_codec, speed_figure, threaded_tool
from tests.benchmarks.silesia import silesia
from tests.filters.lz4.samples import python_lz4, skippable
from tests.filters.lz4.tables import table
from vppacc.filters import lz4

FRAMES = {
    "frames as the lz4 tool writes them": partial(
        python_lz4, block_linked=False, content_checksum=True, store_size=False
    ),
    "frames as python-lz4 writes them": python_lz4,
    "skippable frames": skippable,
}


@benchmark
def lz4_small_frames(bench):
    """The peer is a whole process, and ours is one call, since our start-up is another figure."""
    require_host_codec()
    tool = threaded_tool()
    count = bench.size(20_000, toy=50)
    lines = table("json", 400 * count).splitlines()[:count]
    packed, output = bench.folder / "log.lz4", bench.folder / "log"
    with lz4.Decompressor("cpu") as acc:
        for name, make in FRAMES.items():
            packed.write_bytes(b"".join(map(make, lines)))
            seconds = bench.race(
                before=partial(output.unlink, missing_ok=True),
                peer=lambda: subprocess.run([*tool, "-d", packed, output], check=True),
                ours=lambda: acc.convert(packed, output),
            )
            assert output.read_bytes() == (b"" if make is skippable else b"".join(lines))
            detail = f"{seconds['ours'] / seconds['peer']:.2f}x the tool's time"
            each = seconds["ours"] / count * 1e6
            yield Figure(f"{name}, each", each, "µs", at_most=20, detail=detail)


class WithoutHoles(lz4.Decompressor):
    """No holes are sought in the output of a subclass's kernel."""

    def kernel(self, *arguments):
        return super().kernel(*arguments)


@benchmark
def lz4_holes(bench):
    require_host_codec()
    size = bench.size(GIB // 2, toy=200_000)
    packed, output = bench.folder / "a.lz4", bench.folder / "a"
    with lz4.Decompressor("cpu") as ours, WithoutHoles("cpu") as peer:
        for name, data in ("other data", silesia(bench, size)), ("zeros", bytes(size)):
            lz4.compress_file(io.BytesIO(data), packed, device="cpu", overwrite=True)
            seconds = bench.race(
                rounds=9,
                before=partial(bench.clear_for_output, output),
                peer=partial(peer.convert, packed, output),
                ours=partial(ours.convert, packed, output),
            )
            yield speed_figure(f"{name}, against seeking no holes", seconds, size, at_least=0.95)
    yield Figure("disk space of the zeros", 100 * output.stat().st_blocks * 512 / size, "%")


@benchmark
def lz4_levels(bench):
    require_host_codec()
    tool = threaded_tool()
    size = bench.size(32 << 20, toy=20_000)
    plain, ours, theirs = (bench.folder / name for name in ("a", "a.lz4", "b.lz4"))
    silesia(bench, size).tofile(plain)
    for flag in bench.size(["-2", "-3", "-9", "-12"], toy=["-9"]):
        seconds = bench.race(
            rounds=1,
            ours=partial(
                subprocess.run, [*VPPACC, "compress", "-qf", flag, plain], check=True, **ON_CPU
            ),
            peer=partial(subprocess.run, [*tool, "-f", flag, plain, theirs], check=True),
        )
        growth = 100 * (ours.stat().st_size / theirs.stat().st_size - 1)
        target = None if flag == "-2" else 2
        yield Figure(f"{flag}: size above the tool's", growth, "%", at_most=target)
        yield speed_figure(f"{flag}: speed against the tool", seconds, size)
