"""A plan's options, checked and with their defaults filled in."""

from dataclasses import dataclass
from numbers import Integral

from trainshape.domain.errors import InvalidArgument, NotFound, Reason, limit_exceeded, quote
from trainshape.v1.enums import Strategy as Strategy

MAX_RANKS = 131_072
DEFAULT_BUFFER_SIZE = 500
DEFAULT_INITIAL_TOKENS = 200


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


class Options:
    """Everything but the budget, which a request may leave to a shape that is looked up later."""

    def __init__(
        self,
        strategy: object,
        data_parallel_size: int,
        warmup_steps: int,
        warmup_initial_tokens: int,
        buffer_size: int,
        seed: int,
        allow_oversize: bool,
    ) -> None:
        self.ranks = _count("data_parallel_size", data_parallel_size) or 1
        if self.ranks > MAX_RANKS:
            raise limit_exceeded(f"data_parallel_size is {self.ranks}; the limit is {MAX_RANKS:,}")
        name = str(strategy)
        if name.upper() not in Strategy.__members__:
            raise invalid_budget(f"strategy is {quote(name)}; use BEST_FIT or QUEUE")
        self.strategy = Strategy[name.upper()]
        self.warmup_steps = _count("warmup_steps", warmup_steps)
        self.warmup_initial_tokens = _count("warmup_initial_tokens", warmup_initial_tokens)
        self.buffer_size = _count("buffer_size", buffer_size) or DEFAULT_BUFFER_SIZE
        self.seed = _count("seed", seed)
        self.allow_oversize = allow_oversize

    def budget(self, token_budget: int) -> Budget:
        full = _count("token_budget", token_budget, minimum=1)
        initial = self.warmup_initial_tokens or min(DEFAULT_INITIAL_TOKENS, full)
        if initial > full:
            raise invalid_budget(f"warmup_initial_tokens is {initial}, above the budget of {full}")
        return Budget(full, self.warmup_steps, initial)


def budget_from(
    options: Options, token_budget: int, shape: str, context_length: int | None
) -> Budget:
    """The budget that a request states, or else the context length of the shape that it names."""
    if bool(token_budget) == bool(shape):
        raise invalid_budget("set exactly one of token_budget and shape")
    if not shape:
        return options.budget(token_budget)
    if options.allow_oversize:
        raise invalid_budget(
            "allow_oversize can't be used with shape: it is not validated for longer samples"
        )
    if context_length is None:
        raise NotFound(Reason.VERSION_NOT_FOUND, f"{quote(shape)} is not a validated version")
    return options.budget(context_length)


def invalid_budget(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.INVALID_BUDGET, message)


def _count(name: str, value: object, minimum: int = 0) -> int:
    if not isinstance(value, Integral):
        raise invalid_budget(f"{name} must be an integer, not {type(value).__name__}")
    # A numpy integer would overflow in the planner's arithmetic.
    count = int(value)
    if count < minimum:
        raise invalid_budget(f"{name} is {count}; it must be at least {minimum}")
    return count
