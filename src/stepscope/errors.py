"""The errors we raise on purpose. Their text is written for the user."""


class StepscopeError(Exception):
    """Something could not be done; the message says why."""


class ConfigError(StepscopeError):
    """A config is refused."""

    def __init__(self, message: str, *, settle_s: float = 0.0) -> None:
        super().__init__(message)
        # How long the file must stay unchanged before we believe that its writer is done.
        self.settle_s = settle_s


def describe(error: BaseException) -> str:
    """Returns one line that names the cause."""
    if isinstance(error, StepscopeError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]
