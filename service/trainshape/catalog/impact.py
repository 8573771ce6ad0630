"""Whom a change would hurt: recorded jobs, selected again before and after it."""

from collections.abc import Iterable, Sequence

from trainshape.catalog.demand import WINDOW
from trainshape.catalog.replay import Replay
from trainshape.domain.changes import ImpactedJob
from trainshape.domain.models import Model
from trainshape.domain.versions import Version
from trainshape.store.demand import demand_for
from trainshape.store.reader import Reader


def impact_of(
    reader: Reader, versions: Sequence[Version], models: Sequence[Model], now: int
) -> list[ImpactedJob]:
    """Compare `reader`'s revision with the next one, which its transaction has saved.

    `versions` are the old and new forms of those that changed. Only jobs that could get one of
    them, or that descend from one of the changed `models`, are read.
    """
    before, after = Replay(reader), Replay(Reader(reader.session, reader.revision + 1))
    known = [*before.reference.models.values(), *after.reference.models.values()]
    changed = {version.snapshot.base_model for version in versions}
    changed.update(model.base_model for model in models)
    types = {version.model_type for version in versions} - {""}
    touched = demand_for(
        reader.session,
        now - WINDOW,
        models=_with_descendants(changed, known),
        compatible_models={model.base_model for model in known if model.model_type in types},
        model_types=types,
    )
    jobs = (ImpactedJob(each, before.choice(each.job), after.choice(each.job)) for each in touched)
    return [job for job in jobs if job.before != job.after]


def _with_descendants(roots: set[str], models: Iterable[Model]) -> set[str]:
    children: dict[str, list[str]] = {}
    for model in models:
        children.setdefault(model.derived_from, []).append(model.base_model)
    family, unvisited = set(roots), list(roots)
    while unvisited:
        found = children.pop(unvisited.pop(), [])
        family.update(found)
        unvisited += found
    return family
