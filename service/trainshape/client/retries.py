"""When a call is tried again, and how long it waits first."""

import random
import time
from collections.abc import Callable
from typing import Any

from trainshape.domain.errors import Reason, TrainshapeError, Unavailable

_FIRST_PAUSE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 2.0


def pause(failures: int) -> float:
    """Seconds to wait after this many failures in a row. Jitter keeps clients apart."""
    longest = min(_FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 8), _MAX_PAUSE_SECONDS)
    return random.uniform(longest / 2, longest)


def is_transient(error: TrainshapeError) -> bool:
    return isinstance(error, Unavailable) or error.reason == Reason.OVERLOADED


def seconds_until(timeout: float | None) -> Callable[[], float | None]:
    """What is left of a timeout that starts now; always None if there is none."""
    started = time.monotonic()
    return lambda: None if timeout is None else started + timeout - time.monotonic()


class Attempts:
    """The attempts of one call, which share its deadline."""

    def __init__(self, request: Any, timeout: float, retries: int) -> None:
        self._deadline = time.monotonic() + timeout
        # A late retry of a write could undo someone else's, unless it names its revision.
        is_write = hasattr(request, "expected_revision") and not request.dry_run
        self._retries = 0 if is_write and not request.HasField("expected_revision") else retries
        self._failures = 0

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def pause_after(self, error: TrainshapeError) -> float:
        """Seconds to wait before the next attempt. Raises `error` if there is to be none."""
        self._failures += 1
        seconds = pause(self._failures)
        if (
            not is_transient(error)
            or self._failures > self._retries
            or seconds >= self.seconds_left
        ):
            raise error from None
        return seconds
