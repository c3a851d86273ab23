"""The kernel compresses every kind of data nearly as well as the lz4 tool."""

import zipfile

import pytest

from tests.benchmarks.harness import Unavailable
from tests.benchmarks.lz4_speed import KINDS_OF_DATA, LARGEST_SIZE_RATIO, size_ratios
from tests.filters.lz4.samples import KIB


def assert_near_the_tool(samples):
    try:
        ratios = size_ratios(samples)
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert max(ratios.values()) <= LARGEST_SIZE_RATIO, ratios


@pytest.mark.parametrize("kind", KINDS_OF_DATA)
def test_each_kind_of_data(kind):
    assert_near_the_tool(kind(512 * KIB))


@pytest.mark.parametrize("name", ["dickens", "mr", "nci", "xml"])
def test_silesia(data, name):
    with zipfile.ZipFile(data / "silesia" / f"{name}.zip") as archive:
        assert_near_the_tool([(name, archive.read(name))])
