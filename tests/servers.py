"""An HTTP server on loopback that serves a folder by ranges, and misbehaves on request."""

import contextlib
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Server(ThreadingHTTPServer):
    """Each of `faults` spoils one request: a status, "short" or "hang". `fault` spoils them all."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.faults, self.fault, self.has_etags, self.query = folder, [], None, True, None
        self.requests, self.before_reply, self.is_closing = [], lambda start: None, threading.Event()
        self.one_at_a_time = threading.Lock()

    def url(self, name="index.h5"):
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def handle_error(self, request, client_address):
        """Clients hang up on the replies that they refuse."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        with server.one_at_a_time:
            server.requests.append((start, last + 1))
            server.before_reply(start)
            fault = server.faults.pop() if server.faults else server.fault
        path = server.folder / parts.path.lstrip("/")
        if fault == "hang":
            server.is_closing.wait()
        elif isinstance(fault, int):
            self.reply(fault)
        elif server.query not in (None, parts.query):
            self.reply(403)
        elif not path.is_file():
            self.reply(404)
        else:
            with path.open("rb") as file:
                self.send_range(file, start, last + 1, fault)

    def send_range(self, file, start, stop, fault):
        status = os.fstat(file.fileno())
        if fault == "whole":
            return self.reply(200, file.read())
        if start >= status.st_size:
            return self.reply(416)
        file.seek(start)
        data = file.read(min(stop, status.st_size) - start)
        headers = {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{status.st_size}"}
        if self.server.has_etags:
            headers["ETag"] = f'"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"'
        self.close_connection = fault == "short"
        return self.reply(206, data, headers, len(data) // 2 if fault == "short" else None)

    def reply(self, status, data=b"", headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[:sent])


@contextlib.contextmanager
def serving(folder):
    with Server(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()
            thread.join()
