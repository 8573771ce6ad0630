"""A finished plan, held in arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trainshape.batching.arrays import Integers
from trainshape.domain.errors import InvalidArgument, Reason


class Batch(NamedTuple):
    """The samples that one rank trains on in one step."""

    samples: list[int]
    tokens: int
    step: int
    rank: int
    oversize: bool
    """Whether this is a single sample beyond the full budget."""


@dataclass(frozen=True, eq=False)
class BatchPlan:
    """Batches by step and then by rank. `len` counts them, and iterating gives each `Batch`."""

    samples: Integers
    """Every sample's index, batch after batch."""
    offsets: Integers
    """Batch `b` holds `samples[offsets[b]:offsets[b + 1]]`."""
    tokens: Integers
    """The tokens in each batch."""
    token_budget: int
    data_parallel_size: int
    efficiency: float
    """The share of the batches' budgets that tokens fill, from 0 to 1; 0 without samples."""

    @property
    def steps(self) -> int:
        return len(self) // self.data_parallel_size

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[Batch]:
        samples, offsets = self.samples.data, self.offsets.data
        for batch, tokens in enumerate(self.tokens.data):
            step, rank = divmod(batch, self.data_parallel_size)
            held = samples[offsets[batch] : offsets[batch + 1]].tolist()
            yield Batch(held, tokens, step, rank, tokens > self.token_budget)

    def for_rank(self, rank: int) -> "RankBatches":
        """One data-parallel rank's batches, to pass as a torch `DataLoader`'s `batch_sampler`."""
        if not 0 <= rank < self.data_parallel_size:
            raise InvalidArgument(
                Reason.INVALID_RANK,
                f"the plan has no rank {rank}: its data_parallel_size is {self.data_parallel_size}",
            )
        return RankBatches(self, rank)


@dataclass(frozen=True)
class RankBatches:
    """A list of sample indices for each step. It can be read any number of times."""

    plan: BatchPlan
    rank: int

    def __len__(self) -> int:
        return self.plan.steps

    def __iter__(self) -> Iterator[list[int]]:
        plan = self.plan
        for batch in range(self.rank, len(plan), plan.data_parallel_size):
            yield plan.samples[plan.offsets[batch] : plan.offsets[batch + 1]].tolist()
