"""A web server on loopback that serves ranges of the files in a folder, and counts what it sends."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        path = self.server.folder / unquote(self.path).lstrip("/")
        if not path.is_file():
            self.send_response(404)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        with path.open("rb") as file:
            stat = path.stat()
            start, end = 0, stat.st_size
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                start, end = int(asked[1]), min(int(asked[2]) + 1, end)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{stat.st_size}")
            self.send_header("Content-Length", str(end - start))
            self.send_header("ETag", f'"{stat.st_ino}-{stat.st_mtime_ns}"')
            self.end_headers()
            if self.command == "GET":
                self.server.sent.append((path.name, start, end))
                self.server.paths.append(self.path)
                file.seek(start)
                self.wfile.write(file.read(end - start))

    do_HEAD = do_GET


class FileServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.sent = []  # the name, start and end of each body
        self.paths = []  # and the path that it was asked for by

    def bytes_sent(self):
        return sum(end - start for _, start, end in self.sent)


@contextmanager
def serve_files(folder):
    with FileServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
