"""Packs what a job has stored, with no path or name of the machine that it ran on."""

import os
import re
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

PACKAGES = re.compile(rb"(/[\w.+-]+)+/site-packages")
HOST = re.compile(rb"\b%s\b" % re.escape(socket.gethostname()).encode())


def anonymise(files, folders):
    """Changes the files in place. `folders` has the job's own, each with what stands for it."""
    anonymous = folders | {
        f"{tempfile.gettempdir()}/stepscope-{os.getuid()}": "/dev/shm",
        sys.base_prefix: "/usr",
        Path(__file__).absolute().parents[1]: "/job",
    }
    for path in filter(Path.is_file, files):
        stat, content = path.stat(), path.read_bytes()
        content = PACKAGES.sub(b"/usr/lib/python3/site-packages", content)
        for ours, anyones in anonymous.items():
            content = content.replace(os.fsencode(ours), anyones.encode())
        path.write_bytes(HOST.sub(b"node0", content))
        os.utime(path, (stat.st_atime, stat.st_mtime))


def pack(files, root, target):
    with tarfile.open(target, "w:xz") as archive:
        for path in filter(Path.is_file, files):
            entry = tarfile.TarInfo(HOST.sub(b"node0", bytes(path.relative_to(root))).decode())
            entry.size, entry.mtime = path.stat().st_size, path.stat().st_mtime
            with open(path, "rb") as file:
                archive.addfile(entry, file)
