"""What a selection knows of a revision before it reads any version."""

import functools
from bisect import bisect_left

from trainshape.domain.catalogs import Reference
from trainshape.domain.jobs import Criteria, Job, Ranking, canonical_job, criteria_of
from trainshape.store.reader import Reader

_MAX_PREPARED_JOBS = 2048
_LONGER_THAN_ANY = 2**31
_ANY_RANKING = Ranking.FEWEST_ACCELERATORS


class Lookup:
    def __init__(self, reader: Reader) -> None:
        self.reference = reader.reference()
        prepare = functools.partial(_prepare, self.reference, reader.context_lengths())
        self.prepare = functools.lru_cache(_MAX_PREPARED_JOBS)(prepare)
        """A job's criteria, and their `shared_filter`."""


def _prepare(reference: Reference, lengths: list[int], job: Job) -> tuple[Criteria, Criteria]:
    criteria = criteria_of(canonical_job(job, reference.accelerators), reference)
    return criteria, shared_filter(criteria, lengths)


def shared_filter(criteria: Criteria, context_lengths: list[int]) -> Criteria:
    """Criteria that match the same rows, in a form that other jobs share: the cache's key.

    Only what is known not to matter is dropped, so a new constraint is part of the key.
    """
    job = criteria.job
    index = bisect_left(context_lengths, job.max_seq_len)
    length = context_lengths[index] if index < len(context_lengths) else _LONGER_THAN_ANY
    shared = job._replace(
        max_seq_len=length, lora_rank=min(job.lora_rank, 1), model=None, ranking=_ANY_RANKING
    )
    return Criteria(shared, *criteria[1:])


def related_filter(criteria: Criteria) -> Criteria:
    """Only what `related_versions` reads, so that a model's misses share its rows."""
    job = criteria.job
    shared = Job(
        job.base_model, allow_compatible=job.allow_compatible, training_shape=job.training_shape
    )
    return Criteria(shared, criteria.model, criteria.ancestors)
