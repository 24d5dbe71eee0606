"""The folders by which a process asks its DataLoader workers for samples, or for a census."""

import os


def request_folder(pid: int) -> str:
    """Named also by the process's start time, so that one left by a kill misleads nobody."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        started = int(file.read().rpartition(b")")[2].split()[19])
    return f"/dev/shm/stepscope-{os.getuid()}/{pid}-{started}"


def census_folder(pid: int) -> str:
    return f"{request_folder(pid)}.census"
