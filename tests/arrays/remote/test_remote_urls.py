"""Opening a URL, and keeping its credentials out of all that is shown."""

import base64
import errno
import os
import socket
import sys

import pytest

import vppacc as vpp
from tests.arrays import kit
from tests.arrays.remote.servers import KEY, SECRET
from tests.arrays.remote.ways import (
    ITEMS,
    LAYOUTS,
    QUICKLY,
    all_that_it_says,
    need_fsspec,
    s3_options,
    write,
)
from vppacc import arrays

LOGIN = "Basic " + base64.b64encode(f"me:{SECRET}/".encode()).decode()


def with_login(url):
    return url.replace("//", f"//me:{SECRET}%2F@")


def assert_discreet(*texts):
    assert not [text for text in texts if KEY in text or SECRET in text or LOGIN[6:] in text]


def error_of(kind, words, *args, **options):
    with pytest.raises(kind, match=words) as caught:
        arrays.open(*args, storage_options=options)
    assert_discreet(all_that_it_says(caught.value))
    return caught.value


@pytest.mark.parametrize("version", [2, 3])
def test_a_name_in_a_group_on_a_server_that_lists_nothing(cpu, server, version):
    pytest.importorskip("zarr").open_group(server.folder, zarr_format=version)
    write(server, version=version)
    kit.assert_same(kit.read(cpu, arrays.open(server.url, "a")[:]), ITEMS)
    error_of(ValueError, "pass its name", server.url, retry_config=QUICKLY)


@pytest.mark.parametrize("way", ["S3 URL"])
def test_a_bucket_lists_its_arrays(cpu, server):
    pytest.importorskip("zarr").open_group(server.folder)
    write(server)
    url, options = f"s3://{server.folder.name}", s3_options(server)
    kit.assert_same(kit.read(cpu, arrays.open(url, storage_options=options)[:]), ITEMS)
    error_of(ValueError, r"'a' \(16, 24\)", url, "b", **options)


@pytest.mark.parametrize("way", ["S3 URL"])
def test_wrong_credentials_and_a_wrong_bucket(server):
    write(server)
    url = f"s3://{server.folder.name}/a"
    error_of(PermissionError, url, url, **s3_options(server, secret=f"{SECRET}, mistyped"))
    error_of(FileNotFoundError, "no Zarr array", "s3://no-such-bucket", **s3_options(server))


@pytest.mark.parametrize("way", ["S3 URL"])
def test_an_s3_server_with_nothing_in_between(cpu, server):
    write(server, "shards")
    options = s3_options(server) | {"endpoint": f"http://127.0.0.1:{server.upstream}"}
    array = arrays.open(f"s3://{server.folder.name}/a", storage_options=options)
    kit.assert_same(kit.read(cpu, array[5:9]), ITEMS[5:9])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("library", ["obstore", "fsspec"])
def test_credentials_are_sent_and_never_shown(cpu, server, tmp_path, layout, library):
    write(server, layout)
    if library == "obstore":
        url = f"{with_login(server.url)}/a?signature={SECRET}"
        array = arrays.open(url, storage_options={"retry_config": QUICKLY})
    else:
        need_fsspec()
        options = {"mode": "r", "storage_options": {"params": {"signature": SECRET}}}
        array = arrays.open(
            sys.modules["zarr"].open_array(f"{with_login(server.url)}/a", **options)
        )
    with vpp.trace(trace := tmp_path / "trace.json"):
        kit.assert_same(kit.read(cpu, array[:4]), ITEMS[:4])
        sent = {(request.query, request.headers["authorization"]) for request in server.requests}
        assert sent == {(f"signature={SECRET}", LOGIN)}
        (server.folder / "a/c/0/0").write_bytes(b"damaged")
        for fault in None, 401, 500, "cut":
            server.fail_chunks_with(fault)
            error = cpu.submit(array[:4, :6]).exception()
            assert f"{server.url}/a/c/0/0" in str(error)
            assert_discreet(all_that_it_says(error))
    assert_discreet(repr(array), repr(array[:4]), trace.read_text())


def test_what_is_no_zarr_store(server):
    url = f"{with_login(server.url)}/a?signature={SECRET}"
    assert error_of(FileNotFoundError, "no Zarr array", url).filename == f"{server.url}/a"
    (server.folder / "a").mkdir()
    (server.folder / "a/zarr.json").write_text("<html>Please sign in</html>")
    error_of(ValueError, "cannot read the metadata", url)
    server.meddle = lambda request: 403
    error_of(PermissionError, "Check the credentials", url)


def test_a_server_that_is_down_or_silent():
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        url = with_login(f"http://127.0.0.1:{dead.getsockname()[1]}/a")
        error_of(ConnectionError, "cannot be reached", url, retry_config=QUICKLY)
        dead.listen()
        options = {"retry_config": QUICKLY, "client_options": {"read_timeout": "20ms"}}
        assert error_of(TimeoutError, "in time", url, **options).errno == errno.ETIMEDOUT


def test_a_provider_of_credentials_that_fails(server):
    def provide():
        raise RuntimeError(f"{SECRET} has expired")

    options = {"endpoint": server.url, "region": "us-east-1", "credential_provider": provide}
    error_of(OSError, "s3://bucket", "s3://bucket", **options)


def test_bad_urls_and_options(server):
    options = s3_options(server)
    error_of(ValueError, "malformed", server.url.replace("//", f"//me:{SECRET}/@"))
    error_of(ValueError, "storage_options", f"s3://{KEY}:{SECRET}@bucket", **options)
    error_of(ValueError, "obstore refuses", f"gopher://{KEY}@127.0.0.1")
    error_of(ValueError, "obstore refuses.*secret", "s3://bucket", secret=SECRET, **options)
    error_of(ValueError, "obstore refuses", "s3://bucket", skip_signature=SECRET, **options)
    assert not server.requests


def test_the_extra_is_named_if_obstore_is_missing(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, "vppacc.arrays._zarr.remote.by_obstore", raising=False)
    error_of(ImportError, r"obstore.*vppacc\[remote\]", server.url)


def test_googles_protocol(cpu, server):
    """A plain server can stand in for it, since it reads objects as HTTP does."""
    write(server, "shards")
    options = {"base_url": server.url, "skip_signature": True}
    array = arrays.open("gs://a", storage_options=options)
    kit.assert_same(kit.read(cpu, array[5:9]), ITEMS[5:9])
    server.fail_chunks_with(403)
    assert cpu.submit(array[0]).exception().filename == "gs://a/c/0/0"


def test_azures_protocol_which_has_no_range_from_the_end(cpu, server):
    write(server, "shards")
    options = {"endpoint": server.url, "account_name": "made-up", "skip_signature": True}
    kit.assert_same(kit.read(cpu, arrays.open("az://a", storage_options=options)[5:9]), ITEMS[5:9])
    assert all(r.range for r in server.take_chunk_requests() if r.method == "GET")


def test_a_url_in_the_wrong_place_is_not_repeated():
    url = with_login("http://127.0.0.1/a")
    error_of(ValueError, "scheme", f"simplecache::{url}")
    with pytest.raises(TypeError) as caught:
        arrays.concatenate(url)
    assert_discreet(str(caught.value))


def test_many_urls_on_one_server_share_their_connections(cpu, server):
    write(server)
    opened = [arrays.open(f"{server.url}/a")]
    kit.read(cpu, opened[0][:])
    before = len(os.listdir("/proc/self/fd"))
    opened += [arrays.open(f"{server.url}/a") for _ in range(100)]
    assert len(os.listdir("/proc/self/fd")) < before + 100
    kit.assert_same(kit.read(cpu, opened[-1][:]), ITEMS)
