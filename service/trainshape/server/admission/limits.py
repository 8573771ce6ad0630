"""Limits on the calls that are under way, shared fairly between callers."""

from dataclasses import dataclass, field

from trainshape.domain.errors import Reason, ResourceExhausted
from trainshape.server.admission.queues import current_caller


@dataclass
class ConcurrencyLimit:
    """Enter it for each call of one kind. A call over the limit is refused at once.

    A lone caller may use it all. A caller that then has less than an equal share still gets in,
    up to twice the maximum in all, and those that have more are refused until their calls end.
    """

    kind: str
    maximum: int
    active: int = 0
    _held: dict[str, int] = field(default_factory=dict)

    def __enter__(self) -> None:
        caller = current_caller.get()
        held = self._held.get(caller, 0)
        if self.active >= self.maximum and (
            held * len(self._held) >= self.maximum or self.active >= 2 * self.maximum
        ):
            message = f"the server has {self.maximum:,} {self.kind} already; try again"
            raise ResourceExhausted(Reason.OVERLOADED, message)
        self._held[caller] = held + 1
        self.active += 1

    def __exit__(self, *_error: object) -> None:
        caller = current_caller.get()
        self.active -= 1
        if held := self._held.pop(caller) - 1:
            self._held[caller] = held
