"""What a sample costs its thread, as a moving mean."""

from time import thread_time_ns

_USUAL_NS = 100_000


class Cost:
    """In CPU time. By the clock it would include the wait for the GIL, which costs nothing."""

    def __init__(self) -> None:
        self.ns, self._used_ns = 0.0, thread_time_ns()

    def sample_taken(self) -> None:
        earlier, self._used_ns = self._used_ns, thread_time_ns()
        # Bounded, since the first sight of a stack costs far more than later ones.
        self.ns += (min(self._used_ns - earlier, 2 * self.ns + _USUAL_NS) - self.ns) / 20
