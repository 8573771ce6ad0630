"""The order of the versions that fit. It is total, so every replica gives the same answer."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from trainshape.domain.jobs import Criteria, Ranking
from trainshape.domain.versions import Version
from trainshape.selection.constraints import Match, failures, match_of
from trainshape.selection.precisions import is_quantized


class Choice(NamedTuple):
    version: Version
    match: Match


class Answer(NamedTuple):
    choices: list[Choice]
    """Every version that fits, best first."""
    revision: int
    stale: bool = False


class Verdict(NamedTuple):
    version: Version
    failed: list[str]


def _fewest_accelerators(version: Version) -> tuple[float, ...]:
    snapshot = version.snapshot
    return snapshot.total_accelerators, snapshot.max_supported_context_length


def _smallest_context(version: Version) -> tuple[float, ...]:
    return version.snapshot.max_supported_context_length, -version.create_revision


def _highest_throughput(version: Version) -> tuple[float, ...]:
    throughput = version.evidence.tokens_per_second_per_accelerator if version.evidence else 0
    return -throughput, *_fewest_accelerators(version)


_ORDERS: dict[Ranking, Callable[[Version], tuple[float, ...]]] = {
    Ranking.FEWEST_ACCELERATORS: _fewest_accelerators,
    Ranking.SMALLEST_CONTEXT: _smallest_context,
    Ranking.HIGHEST_THROUGHPUT: _highest_throughput,
}


def rank(criteria: Criteria, versions: Iterable[Version]) -> tuple[list[Choice], list[Verdict]]:
    """The versions that meet every constraint, best first, and those that don't."""
    preferred = criteria.job.accelerator_types
    order = _ORDERS[criteria.job.ranking]
    fitting: list[tuple[Any, ...]] = []
    rejected = []
    for version in versions:
        if failed := failures(criteria, version):
            rejected.append(Verdict(version, failed))
            continue
        snapshot = version.snapshot
        quantized = is_quantized(snapshot.base_model_weight_precision)
        preference = preferred.index(snapshot.accelerator_type) if preferred else 0
        match = match_of(criteria, version)
        fitting.append((match, preference, quantized, order(version), version.name, version))
    fitting.sort()
    return [Choice(entry[-1], entry[0]) for entry in fitting], rejected
