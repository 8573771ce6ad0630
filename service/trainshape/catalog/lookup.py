"""What a selection knows of a revision before it reads any version."""

from bisect import bisect_left
from typing import NamedTuple

from trainshape.domain.catalogs import Reference
from trainshape.domain.jobs import Criteria, Job, Ranking
from trainshape.store.reader import Reader


class Lookup(NamedTuple):
    reference: Reference
    context_lengths: list[int]

    @classmethod
    def read(cls, reader: Reader) -> "Lookup":
        return cls(reader.reference(), reader.context_lengths())

    def shared_filter(self, criteria: Criteria) -> Criteria:
        """Criteria that match the same rows, in a form that other jobs share: the cache's key.

        Only what is known not to matter is dropped, so a new constraint is part of the key.
        """
        job, lengths = criteria.job, self.context_lengths
        index = bisect_left(lengths, job.max_seq_len)
        length = lengths[index] if index < len(lengths) else _LONGER_THAN_ANY
        shared = job._replace(
            max_seq_len=length, lora_rank=min(job.lora_rank, 1), model=None, ranking=_ANY_RANKING
        )
        return criteria._replace(job=shared)


_LONGER_THAN_ANY = 2**31
_ANY_RANKING = Ranking.FEWEST_ACCELERATORS


def related_filter(criteria: Criteria) -> Criteria:
    """Only what `related_versions` reads, so that a model's misses share its rows."""
    job = criteria.job
    shared = Job(
        job.base_model, allow_compatible=job.allow_compatible, training_shape=job.training_shape
    )
    return Criteria(shared, criteria.model, criteria.ancestors)
