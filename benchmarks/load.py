"""Starts `serve` on loopback, and sends it a bounded load from a lightweight client."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import psutil

TIMEOUT_SECONDS = 300
PROGRAM = [sys.executable, str(Path(__file__).resolve().parents[1] / "run_recbole_kgil.py")]


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def measure_memory_mb(self):
        """Return the proportional set size of all its processes: pending pages count once."""
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in processes) / 2**20


class Reply(NamedTuple):
    request: int  # its index in `requests`
    status: int
    body: bytes
    seconds: float


@contextmanager
def start_server(run, workers=1):
    """Yield a `Server` for the directory `run` when every worker is ready."""
    command = [*PROGRAM, "serve", str(run), "--port=0", f"--workers={workers}"]
    with tempfile.TemporaryDirectory() as directory, open(Path(directory) / "log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while True:
                output = Path(log.name).read_text()
                port = re.search(r"http://127.0.0.1:(\d+)", output)
                if port and output.count("startup complete") == workers:
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start:\n{output}")
                time.sleep(0.05)
            time.sleep(0.05)  # a worker listens just after it logs its start-up
            yield Server(int(port[1]), psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()


def encode_post_request(path, body):
    """Return an HTTP POST request as bytes."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


async def _run_client(port, pending, replies):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for index, request in pending:
        start = time.perf_counter()
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        replies.append(Reply(index, int(head[9:12]), body, time.perf_counter() - start))
    writer.close()


def send_requests(port, requests, count, connections=4, until=None):
    """Send `count` requests, cycling through `requests`, and return the replies.

    It stops early when `until(replies)` is true. A request without a reply raises an error.
    """
    replies = []

    def iterate_requests():
        for _, entry in zip(range(count), cycle(enumerate(requests))):
            if until and until(replies):
                return
            yield entry

    async def run_clients():
        pending = iterate_requests()
        await asyncio.gather(*(_run_client(port, pending, replies) for _ in range(connections)))

    asyncio.run(asyncio.wait_for(run_clients(), TIMEOUT_SECONDS))
    return replies


def update_symlink(link, run):
    """Atomically point the symbolic link `link` at the directory `run`."""
    new_link = link.with_name(f"{link.name}.new")
    new_link.symlink_to(Path(run).resolve())
    new_link.replace(link)
