"""`python _slow_server.py FOLDER SECONDS` serves files late, and prints its port.

It shares the cores with those that it serves, so it does as little as it can for each request.
"""

import asyncio
import contextlib
import os
import re
import sys

FOLDER, DELAY_S = sys.argv[1], float(sys.argv[2])


async def answer(request, writer):
    method, path, _ = request.split(" ", 2)
    if not os.path.isfile(FOLDER + path):
        writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        return
    with open(FOLDER + path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        part, head = range(status.st_size), "200 OK"
        if asked := re.search(r"(?i)\nrange: bytes=(\d*)-(\d*)", request):
            first, last = asked.groups()
            part = part[int(first) : int(last or len(part)) + 1] if first else part[-int(last) :]
            head = f"206 Partial\r\nContent-Range: bytes {part[0]}-{part[-1]}/{status.st_size}"
        head += f'\r\nContent-Length: {len(part)}\r\nETag: "{status.st_mtime_ns}"'
        writer.write(f"HTTP/1.1 {head}\r\n\r\n".encode())
        if method == "GET":
            await asyncio.get_running_loop().sendfile(writer.transport, file, part[0], len(part))


async def converse(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, asyncio.CancelledError):
        while True:
            request = await reader.readuntil(b"\r\n\r\n")
            await asyncio.sleep(DELAY_S)
            await answer(request.decode(), writer)


async def main():
    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it ends with its parent


asyncio.run(main())
