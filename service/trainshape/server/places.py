"""Admission: a server that takes every call ends up finishing none in time."""

from dataclasses import dataclass

from trainshape.domain.errors import ResourceExhausted


@dataclass
class Places:
    """A bound on the calls of one kind that are under way. The excess is refused at once."""

    kind: str
    most: int
    taken: int = 0

    def __enter__(self) -> None:
        if self.taken >= self.most:
            raise ResourceExhausted(
                "OVERLOADED", f"the server has {self.most:,} {self.kind} already; try again"
            )
        self.taken += 1

    def __exit__(self, *_error: object) -> None:
        self.taken -= 1
