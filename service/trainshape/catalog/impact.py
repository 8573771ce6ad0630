"""Whom a change would hurt: recorded jobs, selected again before and after it."""

from collections.abc import Sequence

from trainshape.catalog.demand import WINDOW
from trainshape.catalog.replay import Replay
from trainshape.domain.accelerators import Accelerator
from trainshape.domain.changes import ImpactedJob
from trainshape.domain.models import Model, with_descendants
from trainshape.domain.versions import Version
from trainshape.store.demand import demand_for
from trainshape.store.reader import Reader


def impact_of(
    reader: Reader,
    versions: Sequence[Version],
    models: Sequence[Model],
    accelerators: Sequence[Accelerator],
    now: int,
    account: str,
) -> list[ImpactedJob]:
    """Compare `reader`'s revision with the next one, which its transaction has saved.

    `versions` are the old and new forms of those that changed. Only jobs that could get one of
    them, or a version whose model's or accelerator's facts changed, are read. With `account`,
    only its own jobs count.
    """
    before, after = Replay(reader), Replay(Reader(reader.session, reader.revision + 1))
    known = [*before.reference.models.values(), *after.reference.models.values()]
    heirs = with_descendants({model.base_model for model in models}, known)
    affected = {(version.snapshot.base_model, version.model_type) for version in versions}
    affected |= reader.models_where("base_model", heirs)
    affected |= reader.models_where("accelerator_type", [a.accelerator_type for a in accelerators])
    types = {model_type for _, model_type in affected} - {""}
    of_those_types = {model.base_model for model in known if model.model_type in types}
    touched = demand_for(
        reader.session,
        now - WINDOW,
        models=with_descendants(heirs | {name for name, _ in affected}, known),
        compatible_models=with_descendants(of_those_types, known),
        model_types=types,
    )
    seen = (each for each in touched if account in ("", each.job.account))
    jobs = (ImpactedJob(each, before.choice(each.job), after.choice(each.job)) for each in seen)
    return [job for job in jobs if job.before != job.after]
