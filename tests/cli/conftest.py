from pathlib import Path

import pytest

from tests.cli.kit import job_for


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["filter", "compress", "decompress"])
def job(request, _in_empty_folder):
    """Each command in turn, with its input in the file `in`."""
    job = job_for(request.param)
    Path("in").write_bytes(job.source)
    return job
