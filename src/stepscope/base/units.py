"""Figures and names in a form that people read."""


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if abs(seconds) >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if abs(seconds) >= 1e-3 else f"{seconds * 1e6:.0f} us"


def duration_us(microseconds: float | None) -> str:
    return duration(None if microseconds is None else microseconds / 1e6)


def size(count: float | None) -> str:
    if count is None:
        return "-"
    power = sum(abs(count) >= 1024**n for n in (1, 2, 3))
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{count:.0f} B"


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
