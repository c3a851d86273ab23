import pytest


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    """A client of two worker processes, for the tests that leave the scheduler alive."""
    from tests.cluster.servers import cluster_of  # needs Dask, without which those tests skip

    with cluster_of(2, tmp_path_factory.mktemp("dask")) as client:
        yield client
