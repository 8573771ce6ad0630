"""A plan's options, checked and with their defaults filled in."""

from dataclasses import dataclass
from enum import StrEnum
from numbers import Integral

from trainshape.domain.errors import InvalidArgument, quote

MAX_RANKS = 131_072
DEFAULT_BUFFER_SIZE = 500
DEFAULT_INITIAL_TOKENS = 200


class Strategy(StrEnum):
    """How samples are grouped."""

    BEST_FIT = "BEST_FIT"
    """Pack all samples by best-fit decreasing, then shuffle the batches."""
    QUEUE = "QUEUE"
    """Stream the samples, in order, through a buffer."""


def warmup_budget(step: int, full: int, warmup_steps: int, initial: int) -> int:
    """The tokens that a batch may hold at `step`."""
    if warmup_steps <= 0 or step >= warmup_steps:
        return full
    return initial + (full - initial) * step // warmup_steps


@dataclass(frozen=True)
class Budget:
    """The tokens that a batch may hold, step by step."""

    full: int
    warmup_steps: int
    initial: int

    def at(self, step: int) -> int:
        return warmup_budget(step, self.full, self.warmup_steps, self.initial)


@dataclass(frozen=True)
class Options:
    """Everything but the budget, which a request may leave to a shape that is looked up later."""

    strategy: Strategy
    ranks: int
    warmup_steps: int
    warmup_initial_tokens: int
    buffer_size: int
    seed: int
    allow_oversize: bool

    @classmethod
    def checked(
        cls,
        *,
        strategy: object,
        data_parallel_size: int,
        warmup_steps: int,
        warmup_initial_tokens: int,
        buffer_size: int,
        seed: int,
        allow_oversize: bool,
    ) -> "Options":
        ranks = _count("data_parallel_size", data_parallel_size) or 1
        if ranks > MAX_RANKS:
            raise InvalidArgument(
                "LIMIT_EXCEEDED", f"data_parallel_size is {ranks}; the limit is {MAX_RANKS:,}"
            )
        name = str(strategy)
        if name.upper() not in Strategy.__members__:
            raise invalid_budget(f"strategy is {quote(name)}; use BEST_FIT or QUEUE")
        return cls(
            Strategy[name.upper()],
            ranks,
            _count("warmup_steps", warmup_steps),
            _count("warmup_initial_tokens", warmup_initial_tokens),
            _count("buffer_size", buffer_size) or DEFAULT_BUFFER_SIZE,
            _count("seed", seed),
            allow_oversize,
        )

    def budget(self, token_budget: int) -> Budget:
        full = _count("token_budget", token_budget, minimum=1)
        initial = self.warmup_initial_tokens or min(DEFAULT_INITIAL_TOKENS, full)
        if initial > full:
            raise invalid_budget(f"warmup_initial_tokens is {initial}, above the budget of {full}")
        return Budget(full, self.warmup_steps, initial)


def invalid_budget(message: str) -> InvalidArgument:
    return InvalidArgument("INVALID_BUDGET", message)


def _count(name: str, value: object, minimum: int = 0) -> int:
    if not isinstance(value, Integral):
        raise invalid_budget(f"{name} must be an integer, not {type(value).__name__}")
    # A numpy integer would overflow in the planner's arithmetic.
    count = int(value)
    if count < minimum:
        raise invalid_budget(f"{name} is {count}; it must be at least {minimum}")
    return count
