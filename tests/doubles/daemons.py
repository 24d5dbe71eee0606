"""A daemon in a private folder. test_daemon.py checks it against torch's own Kineto client."""

import os
import socket
import struct
import threading

# What `dyno gputrace --iterations 3` hands out, for a file name.
BY_STEPS = """ACTIVITIES_LOG_FILE={}
PROFILE_START_ITERATION=0
PROFILE_START_ITERATION_ROUNDUP=10
ACTIVITIES_ITERATIONS=3

PROFILE_REPORT_INPUT_SHAPES=true
PROFILE_WITH_STACK=false"""


def datagram(kind, payload):
    return struct.pack("Q32s", len(payload), kind) + payload


class Daemon:
    def __init__(self, path):
        self.path, self.heard, self.answers, self.client = str(path), [], [], None
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(self.path)
        self.socket.settimeout(0.05)
        self.running, self.uid, self.for_all, self.served = True, None, None, set()
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.thread.start()

    def hand_out(self, config):
        self.answers.append(datagram(b"req", config.encode()))

    def hand_to_all(self, config, process_limit=3):
        """As `dyno` does, to at most so many processes, each with a trace id of its own."""
        self.for_all, self.process_limit = config, process_limit

    def messages(self, kind):
        return [message for message in self.heard if message[8:40].rstrip(b"\0") == kind]

    def serve(self):
        while self.running:
            try:
                message, self.client = self.socket.recvfrom(4096)
                self.heard.append(message)
                if message[8:12] == b"ctxt":
                    self.send(datagram(b"ctxt", struct.pack("i", 1)))
                elif message[8:11] == b"req":
                    answers, self.answers = self.answers, []
                    is_new = self.for_all and self.client not in self.served
                    if is_new and len(self.served) < self.process_limit:
                        self.served.add(self.client)
                        own = f"{self.for_all}\nREQUEST_TRACE_ID={abs(hash(self.client))}"
                        answers.append(datagram(b"req", own.encode()))
                    for answer in answers or [datagram(b"req", b"")]:
                        self.send(answer)
            except OSError:
                pass

    def send(self, answer):
        extras = []
        if self.uid is not None:  # Only root may speak as another user.
            claim = struct.pack("iII", os.getpid(), self.uid, self.uid)
            extras.append((socket.SOL_SOCKET, socket.SCM_CREDENTIALS, claim))
        self.socket.sendmsg([answer], extras, 0, self.client)

    def stop(self):
        if self.running:
            self.running = False
            self.thread.join()
            self.socket.close()
            os.unlink(self.path)
