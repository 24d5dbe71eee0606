"""Hands a trace to Perfetto's viewer, which runs in the browser and fetches it from this host."""

import shutil
import webbrowser
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import quote, unquote

from stepscope.errors import StepscopeError, describe

VIEWER = "https://ui.perfetto.dev"
# The only one that the viewer's security policy lets it fetch from.
PORT = 9001


def serve_once(trace: Path, tell: Callable[[str], None]) -> None:
    fetched = False

    class Handler(BaseHTTPRequestHandler):
        timeout = 5  # A browser opens spare connections, and sends nothing on them.

        def do_GET(self) -> None:
            nonlocal fetched
            if unquote(self.path) != f"/{trace.name}":
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Access-Control-Allow-Origin", VIEWER)
            self.send_header("Content-Length", str(trace.stat().st_size))
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            with trace.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)
            fetched = True

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = HTTPServer(("127.0.0.1", PORT), Handler)
    except OSError as error:
        raise StepscopeError(
            f"cannot listen on port {PORT} ({describe(error)}). Drag {trace} into {VIEWER} instead."
        ) from None
    with server:
        address = f"{VIEWER}/#!/?url=http://127.0.0.1:{PORT}/{quote(trace.name)}"
        tell(f"open {address} (over SSH, with -L {PORT}:127.0.0.1:{PORT}). Ctrl-C stops waiting.")
        Thread(target=webbrowser.open, args=[address], daemon=True).start()
        while not fetched:
            server.handle_request()
