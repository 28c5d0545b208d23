"""An HTTP proxy on loopback that adds latency and faults, for the tests and the benchmark.

Run as `proxy.py UPSTREAM_PORT --delay 0.03`, it prints its port and serves until standard input closes.
"""

import argparse
import fcntl
import gzip
import os
import re
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedIOBase
from typing import Self

FAULTS = {
    "503-first": "answer the first of each request with 503",
    "429-first": "answer the first of each request with 429",
    "drop-first": "pass the first of each request on, and hang up before its reply",
    "cut-first": "end the body of each first reply half way",
    "cut": "end every body half way",
    "403": "answer 403, quoting the request's headers as S3 does",
    "silent": "never answer",
    "no-range": "ignore Range",
    "no-conditions": "ignore If-Match and If-None-Match",
    "no-head": "answer HEAD with 405",
    "no-length": "send chunked bodies with no Content-Length or ETag",
    "gzip": "send every file whole, with Content-Encoding: gzip",
}
Headers = dict[bytes, bytes]


def read_head(stream: BufferedIOBase) -> tuple[bytes, Headers]:
    first = stream.readline()
    if not first:
        raise ConnectionResetError
    headers = {}
    while line := stream.readline().strip():
        name, _, value = line.partition(b":")
        headers[name.lower()] = value.strip()
    return first, headers


def head_bytes(first: bytes, headers: Headers) -> bytes:
    return first + b"".join(b"%s: %s\r\n" % header for header in headers.items()) + b"\r\n"


def read_body(stream: BufferedIOBase, headers: Headers) -> bytes:
    if headers.pop(b"transfer-encoding", None) is None:
        return stream.read(int(headers.get(b"content-length", 0)))
    body = b""
    while size := int(stream.readline(), 16):
        body += stream.read(size + 2)[:size]
    stream.readline()
    headers[b"content-length"] = b"%d" % len(body)
    return body


class Proxy(socketserver.ThreadingTCPServer):
    """`faults` strike the requests whose first line matches `only`; both may be changed while it serves."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, upstream: int, delay: float = 0, faults: Iterable[str] = (), only: str = "") -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.upstream, self.delay, self.faults, self.only = upstream, delay, set(faults), only
        self.port = self.server_address[1]
        self.requests: list[str] = []
        self.struck: list[str] = []
        self.seen: dict[tuple[bytes, bytes | None], object] = {}

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def faults_for(self, first: bytes, headers: Headers) -> set[str]:
        line = first.decode("latin-1").strip()
        self.requests.append(line)
        if not self.faults or not re.search(self.only, line):
            return set()
        is_first = self.seen.setdefault((first, headers.get(b"range")), headers) is headers
        faults = {fault.removesuffix("-first") for fault in self.faults if is_first or not fault.endswith("-first")}
        if faults:
            self.struck.append(line)
        return faults


class Connection(socketserver.StreamRequestHandler):
    server: Proxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with upstream.makefile("rb") as replies:
                while self.relay(upstream, replies):
                    pass

    def relay(self, upstream: socket.socket, replies: BufferedIOBase) -> bool:
        """Serves one request, and says whether the connection lives on."""
        first, headers = read_head(self.rfile)
        if headers.pop(b"expect", None):
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = read_body(self.rfile, headers)
        faults = self.server.faults_for(first, headers)
        is_head = first.startswith(b"HEAD")
        time.sleep(self.server.delay)
        if "silent" in faults:
            self.rfile.read()
            return False
        for status in (faults & {"403", "429", "503"}) | ({"405"} if is_head and "no-head" in faults else set()):
            quoted = b"<Error><Code>Injected</Code>%s</Error>" % head_bytes(first, headers)
            self.wfile.write(head_bytes(f"HTTP/1.1 {status} No\r\n".encode(), {b"content-length": b"%d" % len(quoted)}))
            self.wfile.write(b"" if is_head else quoted)
            return True
        ignored = [b"range"] if faults & {"no-range", "gzip"} else []
        ignored += [b"if-match", b"if-none-match"] if "no-conditions" in faults else []
        upstream.sendall(head_bytes(first, {name: headers[name] for name in headers if name not in ignored}) + body)

        first, headers = read_head(replies)
        if not faults and not is_head and b"content-length" in headers:
            self.wfile.write(head_bytes(first, headers))
            self.splice(replies, upstream, int(headers[b"content-length"]))
            return True
        body = b"" if is_head else read_body(replies, headers)
        if "drop" in faults:
            return False
        if "gzip" in faults and b" 200 " in first:
            body = b"" if is_head else gzip.compress(body, 1)
            headers |= {b"content-encoding": b"gzip", b"content-length": b"%d" % len(body)}
        if "no-length" in faults:
            headers = {name: headers[name] for name in headers if name not in (b"content-length", b"etag")}
            headers[b"transfer-encoding"] = b"chunked"
            body = b"" if is_head else (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.wfile.write(head_bytes(first, headers) + (body[: len(body) // 2] if "cut" in faults else body))
        return "cut" not in faults

    def splice(self, replies: BufferedIOBase, upstream: socket.socket, count: int) -> None:
        """Passes a body on within the kernel, so that the proxy takes little CPU from what is measured."""
        if count:
            count -= self.wfile.write(replies.read1(min(count, 1 << 16)))
        if not count:
            return
        out, into = os.pipe()
        try:
            with suppress(PermissionError):
                fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 19)
            while count:
                held = os.splice(upstream.fileno(), into, min(count, 1 << 19))
                if not held:
                    raise ConnectionResetError
                count -= held
                while held:
                    held -= os.splice(out, self.connection.fileno(), held)
        finally:
            os.close(out)
            os.close(into)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", type=int, help="the port of the server on 127.0.0.1")
    parser.add_argument("--delay", type=float, default=0, help="seconds added to each request")
    described = "; ".join(f"{name}: {effect}" for name, effect in FAULTS.items())
    parser.add_argument("--faults", nargs="*", default=[], choices=FAULTS, metavar="FAULT", help=described)
    arguments = parser.parse_args()
    with Proxy(arguments.upstream, arguments.delay, arguments.faults) as proxy:
        print(proxy.port, flush=True)
        sys.stdin.read()
