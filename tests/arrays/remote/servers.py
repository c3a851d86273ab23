"""Servers on the loopback interface, which count their requests and misbehave when told to."""

import contextlib
import http.client
import http.server
import re
import shutil
import subprocess
import threading
import zlib
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pytest

KEY, SECRET = "made-up-key", "made-up-secret"
PATIENCE_S = 30


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict

    @property
    def range(self):
        return self.headers.get("range")

    @property
    def is_for_chunks(self):
        return bool(re.search(r"/c/|/\d[\d.]*$", self.path))


class Server(http.server.ThreadingHTTPServer):
    """Serves a folder, or passes requests on to the port `upstream`.

    `meddle` is called with each request, and may wait. It returns `None`, a status, "cut" to hang
    up within the body, "short" for a reply with less of the range, or "shifted" for another range.
    """

    request_queue_size = 256

    def __init__(self, folder, upstream=None, is_plain=False):
        handler = partial(_Plain, directory=folder) if is_plain else _Handler
        super().__init__(("127.0.0.1", 0), handler)
        self.folder, self.upstream = Path(folder), upstream
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.meddle = [], lambda request: None
        self.has_ended = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.has_ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up when they are cancelled."""

    def note(self, handler):
        path, _, query = handler.path.partition("?")
        headers = {name.lower(): value for name, value in handler.headers.items()}
        self.requests.append(request := Request(handler.command, unquote(path), query, headers))
        return request

    def take_chunk_requests(self):
        requests, self.requests = self.requests, []
        return [request for request in requests if request.is_for_chunks]

    def fail_chunks_with(self, fault):
        self.meddle = lambda request: fault if request.is_for_chunks else None


class _Plain(http.server.SimpleHTTPRequestHandler):
    """That of `python -m http.server`, which ignores ranges and gives no ETag."""

    def log_request(self, *args):
        self.server.note(self)

    def log_message(self, *args):
        pass


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        fault = self.server.meddle(request := self.server.note(self))
        if isinstance(fault, int):  # real servers also repeat what they were sent
            status, headers, body = fault, {}, repr(request).encode()
        else:
            status, headers, body = (
                self._passed_on() if self.server.upstream else self._file(request)
            )
        if status == 206 and fault in ("short", "shifted"):
            first, last, size = map(int, re.findall(r"\d+", headers["content-range"]))
            first, body = (first, body[:-1]) if fault == "short" else (first + 1, body)
            last = first + len(body) - 1
            headers["content-range"] = f"bytes {first}-{last}/{size}"
        self.send_response_only(status)
        lengths = (
            {}
            if self.command == "HEAD" and "content-length" in headers
            else {"content-length": len(body)}
        )
        for name, value in (headers | lengths).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        self.close_connection = fault == "cut"

    do_HEAD = do_GET

    def _file(self, request):
        if not (path := self.server.folder / request.path.lstrip("/")).is_file():
            return 404, {}, b""
        body = path.read_bytes()
        headers = {"etag": f'"{zlib.crc32(body)}-{zlib.adler32(body)}"'}
        headers["last-modified"] = self.date_time_string(0)
        if not request.range:
            return 200, headers, body
        first, last = request.range.removeprefix("bytes=").split("-")
        part = range(len(body))
        if not (
            part := part[int(first) : int(last or len(part)) + 1] if first else part[-int(last) :]
        ):
            return 416, {}, b""
        headers["content-range"] = f"bytes {part[0]}-{part[-1]}/{len(body)}"
        return 206, headers, body[part.start : part.stop]

    def _passed_on(self):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, headers=self.headers)
            reply = upstream.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            headers.pop("transfer-encoding", None)
            # rclone sends a range with the status 200, where Amazon's is 206.
            return 206 if "content-range" in headers else reply.status, headers, reply.read()


@contextlib.contextmanager
def s3_server(folder):
    """Gives the port of rclone's, which checks signatures. Each folder in `folder` is a bucket."""
    if not (rclone := shutil.which("rclone")):
        pytest.skip("needs rclone 1.65 or later")
    command = [rclone, "serve", "s3", folder, "--addr=127.0.0.1:0", f"--auth-key={KEY},{SECRET}"]
    command += ["--config=", f"--cache-dir={folder}/.cache", "--dir-cache-time=0s"]
    with (
        open(log := folder / ".log", "w") as file,
        subprocess.Popen(command, stderr=file) as server,
    ):
        try:
            while not (found := re.search(r"127\.0\.0\.1:([1-9]\d*)/", log.read_text())):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(0.02)
                    pytest.skip(f"needs rclone 1.65 or later: {log.read_text()[-200:]}")
            yield int(found[1])
        finally:
            server.kill()
