"""A plan's options, checked and with their defaults filled in."""

from dataclasses import dataclass
from numbers import Integral

from trainshape.batching.lengths import MAX_LENGTH
from trainshape.domain.errors import InvalidArgument, NotFound, Reason, limit_exceeded, quote
from trainshape.domain.recipes import ContextParallelStyle
from trainshape.domain.snapshots import Snapshot
from trainshape.v1.enums import Strategy as Strategy

MAX_RANKS = 131_072
MAX_SAMPLES_PER_STEP = 1_000_000  # a step is spread in Python's lists, at 200 bytes a sample
DEFAULT_BUFFER_SIZE = 500
DEFAULT_INITIAL_TOKENS = 200
DEFAULT_HIDDEN_SIZE = 4096


def warmup_budget(step: int, full: int, warmup_steps: int, initial: int) -> int:
    """The tokens that a batch may hold at `step`."""
    if warmup_steps <= 0 or step >= warmup_steps:
        return full
    return initial + (full - initial) * step // warmup_steps


@dataclass(frozen=True)
class Budget:
    """The tokens that a batch may hold, step by step, and how its samples are counted."""

    full: int
    warmup_steps: int
    initial: int
    multiple: int
    """Each sample is padded to a multiple of this."""
    hidden_size: int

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
        pad_to_multiple_of: int,
        padded: bool,
        gradient_accumulation_steps: int,
        balance: bool,
        hidden_size: int,
        repack: bool,
        samples_per_step: int,
    ) -> None:
        self.ranks = checked_count("data_parallel_size", data_parallel_size) or 1
        if self.ranks > MAX_RANKS:
            raise limit_exceeded(f"data_parallel_size is {self.ranks}; the limit is {MAX_RANKS:,}")
        name = str(strategy)
        if name.upper() not in Strategy.__members__:
            raise invalid_budget(f"strategy is {quote(name)}; use BEST_FIT or QUEUE")
        self.strategy = Strategy[name.upper()]
        self.warmup_steps = checked_count("warmup_steps", warmup_steps)
        self.warmup_initial_tokens = checked_count("warmup_initial_tokens", warmup_initial_tokens)
        self.buffer_size = checked_count("buffer_size", buffer_size) or DEFAULT_BUFFER_SIZE
        self.seed = checked_count("seed", seed)
        self.allow_oversize = allow_oversize
        self.multiple = _limited("pad_to_multiple_of", pad_to_multiple_of)
        self.padded = padded
        self.accumulation = (
            _limited("gradient_accumulation_steps", gradient_accumulation_steps) or 1
        )
        self.balance = balance
        self.hidden_size = _limited("hidden_size", hidden_size)
        self.repack = repack
        self.samples_per_step = _limited("samples_per_step", samples_per_step, MAX_SAMPLES_PER_STEP)
        if self.samples_per_step and (self.warmup_steps or repack):
            raise invalid_budget(
                f"{'repack' if repack else 'warmup_steps'} can't be used with samples_per_step, "
                "which alone decides what an optimizer step trains on"
            )
        if 0 < self.samples_per_step < self.ranks * self.accumulation:
            raise invalid_budget(
                f"samples_per_step is {self.samples_per_step}, but an optimizer step has at least "
                f"{self.ranks * self.accumulation} batches, and each needs a sample"
            )

    def budget(self, token_budget: int, multiple: int = 1, hidden_size: int = 0) -> Budget:
        """`multiple` and `hidden_size` are a shape's, and hold where no option is given."""
        full = checked_count("token_budget", token_budget, minimum=1)
        initial = self.warmup_initial_tokens or min(DEFAULT_INITIAL_TOKENS, full)
        if initial > full:
            raise invalid_budget(f"warmup_initial_tokens is {initial}, above the budget of {full}")
        hidden_size = self.hidden_size or hidden_size or DEFAULT_HIDDEN_SIZE
        return Budget(full, self.warmup_steps, initial, self.multiple or multiple, hidden_size)


def budget_from(
    options: Options, token_budget: int, shape: str, found: tuple[Snapshot, int] | None
) -> Budget:
    """The budget that a request states, or else that of the shape that it names.

    `found` is that shape's snapshot and its model's hidden size, which is 0 if unknown.
    """
    if bool(token_budget) == bool(shape):
        raise invalid_budget("set exactly one of token_budget and shape")
    if not shape:
        return options.budget(token_budget)
    if options.allow_oversize:
        raise invalid_budget(
            "allow_oversize can't be used with shape: it is not validated for longer samples"
        )
    if found is None:
        raise NotFound(Reason.VERSION_NOT_FOUND, f"{quote(shape)} is not a validated version")
    snapshot, hidden_size = found
    return options.budget(snapshot.max_supported_context_length, _pieces(snapshot), hidden_size)


def _pieces(snapshot: Snapshot) -> int:
    """Into how many equal pieces the shape cuts a sample."""
    scheme, recipe = snapshot.trainer_sharding_scheme, snapshot.recipe
    pieces = scheme.context_parallelism or 1
    # A ring gives each rank an early and a late piece. Megatron cuts so for every style.
    ring = recipe.context_parallel_style is not ContextParallelStyle.ULYSSES
    if pieces > 1 and (ring or recipe.framework == "megatron"):
        pieces *= 2
    return pieces * (scheme.tensor_parallelism or 1) if scheme.sequence_parallelism else pieces


def invalid_budget(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.INVALID_BUDGET, message)


def checked_count(name: str, value: object, minimum: int = 0) -> int:
    if not isinstance(value, Integral):
        raise invalid_budget(f"{name} must be an integer, not {type(value).__name__}")
    # A numpy integer would overflow in the planner's arithmetic.
    count = int(value)
    if count < minimum:
        raise invalid_budget(f"{name} is {count}; it must be at least {minimum}")
    return count


def _limited(name: str, value: object, limit: int = MAX_LENGTH) -> int:
    if (count := checked_count(name, value)) > limit:
        raise limit_exceeded(f"{name} is over the limit of {limit:,}")
    return count
