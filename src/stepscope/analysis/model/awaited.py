"""Words for what a blocked thread waits for, and what to do about it."""

from stepscope.store.trouble import Awaited


def words(awaited: Awaited) -> str:
    kind, target, detail = awaited
    held, other = f", held by {detail}" * bool(detail), detail or "another process"
    return {
        "file": f"the file {detail} ({target})" if detail else target,
        "file_lock": f"a lock on the file {target}{held}",
        "peer": f"the peer at {target}",
        "full_pipe": f"room in {target}, a full pipe that {other} should read",
        "empty_pipe": f"a pipe that {other} writes to",
        "workers": "DataLoader workers that are starting",
        "child": f"the end of {detail or f'its child {target}'}",
    }.get(kind, f"the lock {target}{held}")


def in_brief(awaited: Awaited) -> str:
    kind, target, _ = awaited
    return (
        f"it waits for storage ({target})" if kind == "file" else f"it waits for {words(awaited)}"
    )


def remedy(awaited: Awaited) -> str:
    return {
        "file": "Check that storage and what else uses it, or use a local disk.",
        "file_lock": "Give each process a file of its own, or hold that lock for less long.",
        "peer": "Check that service, and the way to it.",
        "full_pipe": "Have the reader empty that pipe while the writer runs, as communicate() "
        "does, or send the output to a file. Take a queue's items before joining its process.",
        "empty_pipe": "Look at what the writer does, or why it has ended, and add a time-out.",
        "workers": "Make the DataLoader once, with persistent_workers=True.",
        "child": "Look at what that process does, or do not wait for it here.",
    }.get(awaited[0], "Let the holder do its slow work outside the lock.")
