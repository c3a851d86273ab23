"""`vpp.draw_trace`."""

import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import vppacc as vpp
from tests.trace_kit import Copier, copy_file
from vppacc._trace.drawing import _COLOURS
from vppacc._trace.records import EPOCH, Subject

matplotlib = pytest.importorskip("matplotlib")


@pytest.fixture
def trace(tmp_path):
    """A second of reading, and then three of computing."""
    subject = Subject("A $\\nonsense$ <b>\0", {})
    with vpp.trace(tmp_path / "made.json"):
        subject.note_span("read", EPOCH + 5, EPOCH + 6, 0, 0, None)
        subject.note_span("kernel", EPOCH + 6, EPOCH + 9, 0, 0, None)
    return tmp_path / "made.json"


def columns_of(stage, picture):
    from matplotlib import colors, image

    matches = np.isclose(image.imread(picture), colors.to_rgba(_COLOURS[stage]), atol=1e-3)
    return np.flatnonzero(matches.all(axis=2).any(axis=0))


def test_bars_have_the_places_and_lengths_of_their_spans(trace, tmp_path):
    picture = tmp_path / "trace.png"
    vpp.draw_trace(trace, picture)
    read, kernel = columns_of("read", picture), columns_of("kernel", picture)
    assert read.max() <= kernel.min()
    assert len(kernel) / len(read) == pytest.approx(3, rel=0.02)

    vpp.draw_trace(trace, picture, start=0.5, stop=1.5)
    assert len(columns_of("kernel", picture)) == pytest.approx(
        len(columns_of("read", picture)), 0.02
    )


def test_labels_name_the_device_and_tracks_and_stay_text(trace, tmp_path):
    def labels(trace):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            vpp.draw_trace(trace, tmp_path / "trace.svg")
        return set(ElementTree.parse(tmp_path / "trace.svg").getroot().itertext())

    with vpp.trace(tmp_path / "run.json"), Copier("emu:0,emu:1") as acc:
        copy_file(acc, tmp_path)
    title = "Copier on emu:0 (software emulation), emu:1 (software emulation)"
    assert {title, "send", "upload: emu:1", "memory on emu:0"} <= labels(tmp_path / "run.json")
    assert "A $\\nonsense$ <b>?" in labels(trace)


@pytest.mark.parametrize("window", [{"start": 5}, {"start": 2, "stop": 1}, {"stop": np.nan}])
def test_a_window_outside_the_trace_is_refused(trace, tmp_path, window):
    with pytest.raises(ValueError, match="lasts 4 s"):
        vpp.draw_trace(trace, tmp_path / "trace.png", **window)


@pytest.mark.parametrize("text", ["", "[1]", '{"traceEvents": [{}]}', '{"traceEvents": []}'])
def test_a_file_with_no_spans_is_named(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json"):
        vpp.draw_trace(tmp_path / "other.json", tmp_path / "trace.png")
    assert not (tmp_path / "trace.png").exists()


def test_a_missing_matplotlib_names_the_extra(trace, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError) as caught:
        vpp.draw_trace(trace, tmp_path / "trace.png")
    assert "vppacc[plot]" in caught.value.__notes__[0]
