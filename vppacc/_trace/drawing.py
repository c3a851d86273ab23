"""A trace as a picture, for where Perfetto is not at hand."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from vppacc._trace.records import STAGES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PALETTE = ("#767676", "#56b4e9", "#0072b2", "#d55e00", "#cc79a7", "#009e73", "#e69f00", "#6a51a3")
_COLOURS = dict(zip(STAGES, _PALETTE, strict=True))
_WIDTH_INCHES, _ROW_INCHES, _MARGIN_INCHES, _DPI = 10, 0.24, 0.5, 110
_MEMORY_ROWS = 3
_MOST_ROWS = 2000  # matplotlib draws at most 65,536 pixels

Span = tuple[float, float]
"""Start and end, in milliseconds."""


class _Track:
    def __init__(self) -> None:
        self.name = self.stage = ""
        self.spans: list[Span] = []


class _Panel:
    """One accelerator."""

    def __init__(self) -> None:
        self.title = ""
        self.tracks: dict[int, _Track] = defaultdict(_Track)
        self.memory: dict[str, list[tuple[float, float]]] = defaultdict(list)


def draw_trace(
    trace: str | os.PathLike[str],
    picture: str | os.PathLike[str],
    *,
    start: float = 0.0,
    stop: float | None = None,
) -> None:
    """Draw a trace as a timeline for each accelerator, above its memory use.

    It needs matplotlib, from the extra `plot`.

    Args:
        trace: A file that `vpp.trace` wrote.
        picture: The file to write. Its extension, such as `.png` or `.svg`, gives the format.
        start: Where to begin, in seconds from the first span.
        stop: Where to end, in the same seconds. By default, at the end of the last span.

    Raises:
        ImportError: matplotlib is not installed.
        ValueError: The file is no trace, has no spans or too many rows, or `start` and `stop`
            choose no part of it.

    Example::

        vpp.draw_trace("run.json", "run.png", stop=0.05)
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        error.add_note("Drawing a trace needs matplotlib: pip install 'vppacc[plot]'")
        raise
    panels = _read(trace)
    spans = [span for panel in panels for track in panel.tracks.values() for span in track.spans]
    if not spans:
        raise ValueError(f"{os.fspath(trace)!r} has no spans. Run an accelerator while tracing.")
    origin = min(span[0] for span in spans)
    end = max(span[1] for span in spans) - origin
    window = start * 1e3, end if stop is None else stop * 1e3
    if not window[0] < min(window[1], end) or not all(map(math.isfinite, window)):
        raise ValueError(f"The trace lasts {end / 1e3:g} s. Choose a start and a stop within it.")

    heights = [rows for panel in panels for rows in (len(panel.tracks) + 1, _MEMORY_ROWS)]
    if sum(heights) > _MOST_ROWS:
        raise ValueError(f"The trace has over {_MOST_ROWS:,} rows. Open it in Perfetto instead.")
    size = _WIDTH_INCHES, sum(heights) * _ROW_INCHES + _MARGIN_INCHES * (len(panels) + 1)
    figure = Figure(size, dpi=_DPI, layout="constrained")
    axes = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for panel, above, below in zip(panels, axes[::2], axes[1::2], strict=True):
        _draw_spans(above, panel, origin, window)
        _draw_memory(below, panel, origin)
    axes[-1].set(xlim=window, xlabel="milliseconds")
    figure.savefig(picture)


def _read(path: str | os.PathLike[str]) -> list[_Panel]:
    import json  # keeps `import vppacc` quick

    panels: dict[int, _Panel] = defaultdict(_Panel)
    with open(path, "rb") as file:
        try:
            for event in json.load(file)["traceEvents"]:
                _add(event, panels[event["pid"]])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{os.fspath(path)!r} is not a file that vpp.trace wrote.") from error
    return [panel for panel in panels.values() if panel.tracks]


def _add(event: dict[str, Any], panel: _Panel) -> None:
    name, args = event["name"], event["args"]
    if name == "process_name":
        panel.title = args["name"]
    elif name == "thread_name":
        panel.tracks[event["tid"]].name = args["name"]
    elif event["ph"] == "C":
        panel.memory[name].append((event["ts"] / 1e3, args["bytes"] / 1e6))
    elif event["ph"] == "X" and name in STAGES:
        track, start = panel.tracks[event["tid"]], event["ts"] / 1e3
        track.stage = name
        track.spans.append((start, start + event["dur"] / 1e3))


def _draw_spans(axes: Axes, panel: _Panel, origin: float, window: tuple[float, float]) -> None:
    used = (track for track in panel.tracks.values() if track.spans)
    tracks = sorted(used, key=lambda track: (STAGES.index(track.stage), track.name))
    pixel = (window[1] - window[0]) / (_WIDTH_INCHES * _DPI)
    for row, track in enumerate(tracks):
        moved = ((start - origin, end - origin) for start, end in sorted(track.spans))
        shown = [span for span in moved if span[1] >= window[0] and span[0] <= window[1]]
        # Alternate shades tell neighbours apart.
        for parity, alpha in enumerate((1.0, 0.6)):
            bars = [(a, max(b - a, pixel)) for a, b in shown[parity::2]]
            colour = _COLOURS[track.stage]
            axes.broken_barh(bars, (row - 0.4, 0.8), facecolor=colour, alpha=alpha, linewidth=0)
    axes.set_yticks(range(len(tracks)), [_plain(track.name) for track in tracks], parse_math=False)
    axes.set_ylim(len(tracks) - 0.4, -0.6)
    axes.set_title(_plain(panel.title), loc="left", fontsize="medium", parse_math=False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_memory(axes: Axes, panel: _Panel, origin: float) -> None:
    for name, samples in panel.memory.items():
        times = [time - origin for time, _ in samples]
        axes.step(times, [size for _, size in samples], where="post", linewidth=1, label=name)
    if len(panel.memory) > 1:
        axes.legend(fontsize="x-small", loc="upper right")
    axes.set_ylabel("memory, MB", rotation=0, ha="right", va="center")
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)


def _plain(name: str) -> str:
    """No font has control characters, and SVG cannot hold them."""
    return "".join(char if char.isprintable() else "?" for char in name)
