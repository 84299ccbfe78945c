"""A web server on loopback that serves a folder by ranges, and misbehaves on request."""

import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class FaultyServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = Path(root)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: Called with the path and first byte of each request; returns None, a fault's name, or (status, headers).
        self.fault = lambda path, start: None
        self.missing_status = 404
        self.bytes_sent = 0
        #: The path and headers of each request.
        self.requests = []
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        name = unquote(urlsplit(self.path).path).lstrip("/")
        path = self.server.root / name
        self.server.requests.append((name, self.headers))
        if not path.is_file():
            return self.reply(self.server.missing_status, b"no such file")
        content = path.read_bytes()
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        fault = self.server.fault(name, start)
        if fault == "stall":
            self.server.released.wait()
        if fault in ("stall", "hang up"):
            self.close_connection = True
        elif isinstance(fault, tuple):
            self.send_response_only(fault[0])
            for header, value in {**fault[1], "Content-Length": "0"}.items():
                self.send_header(header, value)
            self.end_headers()
        elif fault == "busy":
            self.reply(503, b"try again")
        elif fault == "whole file":
            self.reply(200, content)
        elif fault == "whole file, chunked":
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(content), content))
        elif start >= len(content):
            self.reply(416, b"", f"bytes */{len(content)}")
        else:
            self.reply_with_range(content, start, last, fault)

    def reply_with_range(self, content, start, last, fault):
        if fault == "other range":
            shift = -2 if start else 2
            start, last = start + shift, last + shift
        body = content[start : last + 1]
        if fault == "short range":
            body = body[:-2]
        self.reply(206, body, f"bytes {start}-{start + len(body) - 1}/{len(content)}", fault == "cut off")

    def reply(self, status, body, content_range=None, cut_off=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut_off else body)
        self.server.bytes_sent += len(body)
        self.close_connection |= cut_off

    def log_message(self, *_):
        pass
