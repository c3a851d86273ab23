"""What `--scheduler` refuses before any worker is involved, and `--skip-existing` without it."""

import os
from pathlib import Path

import pytest

from vppacc._cli import main

pytest.importorskip("distributed")

from vppacc._cli import cluster


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").write_text("a")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["a", "-c"], "standard output: The workers cannot reach it"),
        (["a", "-o", "/dev/stdout"], "/dev/stdout: The workers cannot reach it"),
        (["pipe"], "pipe: The workers cannot reach it"),
        (["a", "--stats"], "--stats and --trace show one process"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused(arguments, complaint, capfd):
    os.mkfifo("pipe")
    assert main(["compress", "--scheduler", "tcp://127.0.0.1:0", *arguments]) == 1
    assert complaint in capfd.readouterr().err


def test_force_replaces_no_input_although_another_task_has_it():
    Path("a.lz4").write_text("also an input")
    pairs = [(Path("a"), Path("a.lz4")), (Path("a.lz4"), Path("a.lz4.lz4"))]
    refused = []
    assert list(cluster._permitted(pairs, True, refused.append)) == pairs[1:]
    assert "also the output" in str(refused[0].error)


def test_skip_existing_works_on_one_machine_too(capfd):
    Path("b").write_text("b")
    Path("a.lz4").write_text("finished")
    assert main(["compress", "--skip-existing", "a", "b"]) == 0
    assert capfd.readouterr().err.startswith("1 skipped\n")
    assert Path("a.lz4").read_text() == "finished"
    assert Path("b.lz4").exists()
