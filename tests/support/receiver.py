"""A chat's webhook, on loopback."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        chat, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        chat.authorization = self.headers["Authorization"]
        chat.tried_at.append(time.time())
        status, headers, answer = chat.answer()
        chat.messages += [json.loads(body)] * (status == 200 and answer == b"ok")
        time.sleep(chat.delay_s)
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer)

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    """It gives those in `answers` first: a status, a body, or a status with its headers."""

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.messages, self.answers, self.tried_at, self.delay_s = [], [], [], 0
        self.url = f"http://127.0.0.1:{self.server_port}/s3cr3t"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def answer(self):
        match self.answers.pop(0) if self.answers else 200:
            case bytes(body):
                return 200, {}, body
            case (status, headers):
                return status, headers, b"ok"
            case status:
                return status, {}, b"ok"

    def seen(self, *keys):
        return [tuple(map(each.get, keys)) if keys[1:] else each[keys[0]] for each in self.messages]

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()
