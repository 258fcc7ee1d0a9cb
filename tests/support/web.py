"""A web server on loopback whose answers a test can spoil."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path)[1:]
        file = server.folder / name
        if answer := server.spoil(self.path[1:]):
            status, headers = answer if isinstance(answer, tuple) else (answer, {})
            return self._send(status, headers, b"")
        if not file.is_file():
            return self._send(server.absent, {}, b"")
        content, headers = file.read_bytes(), {"ETag": f'"{file.stat().st_mtime_ns}"'}
        if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            start, last = wanted.groups()
            content = content[int(start) : int(last or len(content)) + 1] if start else content[-int(last) :]
        return self._send(206 if wanted else 200, headers, content)

    do_HEAD = do_GET

    def _send(self, status, headers, content):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def web_server(folder):
    """It serves the folder at its `url`, and answers for an absent file with the status `absent`.

    `spoil(path)` may return another answer: a status, or that and headers.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.absent, server.spoil = folder, 404, lambda path: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
