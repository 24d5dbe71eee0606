"""One end of the socket. To send never blocks, and a message arrives whole or not at all.

It uses `_socket`, which gevent and eventlet leave alone.
"""

import _socket
import json
import os
import struct
from typing import Any

from stepscope.base.signal_errors import ignoring
from stepscope.channel.messages import Message
from stepscope.native.libc import memory_file
from stepscope.store.files import encode_document

# A longer message goes in a file in memory, with this in its place.
_MOST_BYTES, _IN_A_FILE = 32 << 10, b"@"
_DESCRIPTOR, _CREDENTIALS = struct.Struct("i"), struct.Struct("iII")
_ROOM = _socket.CMSG_SPACE(2 * _DESCRIPTOR.size)
_AT_ONCE = _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL
Packet = tuple[bytes, list[tuple[int, int, bytes]], int, Any]


def new_socket() -> _socket.socket:
    made = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    made.setblocking(False)
    return made


class Descriptor:
    """A file of ours. The job may close all its files, and open another with the same number."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._identity = self._identify()

    @property
    def is_ours(self) -> bool:
        return self._identity is not None and self._identify() == self._identity

    def close(self) -> None:
        if self.is_ours:
            self._identity = None
            os.close(self.number)

    def _identify(self) -> tuple[int, int] | None:
        with ignoring(OSError):
            info = os.fstat(self.number)
            return info.st_dev, info.st_ino
        return None


class Connection:
    def __init__(self, connected: _socket.socket) -> None:
        connected.setblocking(True)
        self._socket = connected
        self.descriptor = Descriptor(connected.fileno())
        peer = connected.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
        self.peer_pid, uid, _ = _CREDENTIALS.unpack(peer)
        # The socket's name has no permissions, so the kernel's word on the peer is the only guard.
        self.is_trusted = uid == os.geteuid() and self.peer_pid > 0

    def send(self, message: Message, descriptor: int | None = None) -> bool:
        """False if the other side is gone, or too far behind."""
        document = {"type": type(message).__name__, **vars(message)}
        content, files = encode_document(document, compact=True), [descriptor]
        try:
            with ignoring(OSError):
                if len(content) > _MOST_BYTES:
                    files.append(file := memory_file())
                    with open(file, "wb", closefd=False) as writer:
                        writer.write(content)
                    content = _IN_A_FILE
                numbers = b"".join(_DESCRIPTOR.pack(n) for n in files if n is not None)
                extras = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] * bool(numbers)
                if self.descriptor.is_ours:
                    return bool(self._socket.sendmsg([content], extras, _AT_ONCE))
            return False
        finally:
            for made in filter(None, files[1:]):
                os.close(made)

    def receive(self, *, wait: bool = True) -> Packet | None:
        """None once the other side has gone. Without `wait`, it may raise BlockingIOError."""
        flags = _socket.MSG_CMSG_CLOEXEC | (0 if wait else _socket.MSG_DONTWAIT)
        try:
            packet = self._socket.recvmsg(_MOST_BYTES, _ROOM, flags)
        except BlockingIOError:
            raise
        except ConnectionResetError:
            # It went with our messages unread. Its own last ones are still there.
            return self.receive(wait=wait)
        except OSError:
            return None
        return packet if packet[0] else None

    def hang_up(self) -> None:
        """Also wakes a thread that waits in `receive`."""
        if self.descriptor.is_ours:
            with ignoring(OSError):
                self._socket.shutdown(_socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.detach()
        self.descriptor.close()


def unpack(packet: Packet) -> tuple[dict[str, Any], int | None]:
    """The message as plain data, and the file that came with it."""
    content, extras, _, _ = packet
    files = [n for _, _, numbers in extras for (n,) in _DESCRIPTOR.iter_unpack(numbers)]
    if content == _IN_A_FILE:
        if not files:
            raise OSError("a message is lost, since the process has too many open files")
        with open(files.pop(), "rb") as file:
            file.seek(0)
            content = file.read()
    # The decoder of msgspec would refuse a path that is not Unicode.
    return json.loads(content), next(iter(files), None)
