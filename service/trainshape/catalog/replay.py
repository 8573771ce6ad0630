"""Selection for reports: at any revision, in the calling thread, and with no log or demand."""

import functools

from trainshape.catalog.lookup import Lookup
from trainshape.domain.jobs import Criteria, Job, criteria_of
from trainshape.domain.versions import Version
from trainshape.selection.ranking import Choice, rank
from trainshape.store import candidates
from trainshape.store.reader import Reader

_CACHED_FILTERS = 4096


class Replay:
    """Takes jobs that are canonical already, as recorded demand is."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._lookup = Lookup(reader)
        self.reference = self._lookup.reference
        self._fitting = functools.lru_cache(_CACHED_FILTERS)(
            lambda shared: reader.found_by(candidates.fitting_versions(reader.revision, shared))
        )

    def choices(self, job: Job) -> list[Choice]:
        self._reader.session.raise_if_abandoned()
        criteria = criteria_of(job, self.reference)
        versions = self._fitting(self._lookup.shared_filter(criteria))
        return rank(criteria, versions, functools.partial(self._lookup.faults, job.account))[0]

    def choice(self, job: Job) -> str:
        """The name of the version that the job gets; empty for a miss."""
        choices = self.choices(job)
        return choices[0].version.name if choices else ""

    def related(self, criteria: Criteria) -> list[Version]:
        return self._reader.found_by(candidates.related_versions(self._reader.revision, criteria))
