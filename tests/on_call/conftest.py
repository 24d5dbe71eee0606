import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def chat(monkeypatch):
    """A receiver on loopback. It gives the statuses in `answers` first, and then 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.authorization = self.headers["Authorization"]
            status = server.answers.pop(0) if server.answers else 200
            server.messages += [body] * (status == 200)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.messages, server.answers, server.body = [], [], b"ok"
        server.url = f"http://127.0.0.1:{server.server_port}/s3cr3t"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()
