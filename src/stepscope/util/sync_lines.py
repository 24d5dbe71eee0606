"""Tells by its text a line that waits for the device. The job uses it too."""

import re

# These read a tensor's values on the host, or wait for a stream.
SYNCS = re.compile(r"\.(item|tolist|cpu|numpy|nonzero|synchronize|cuda|npu|to)\(|\bfloat\(")
_USES_THE_VALUES = re.compile(
    r"\.(cpu|numpy)\(\)\s*(\[|\.(?!(numpy|tolist|item|detach)\())|\bn(p|umpy)\.\w+.*\.(cpu|numpy)\("
)


def is_a_sync(line: str) -> bool:
    """Tells a line that does nothing on the host with the values that it has waited for."""
    return bool(SYNCS.search(line)) and not _USES_THE_VALUES.search(line)
