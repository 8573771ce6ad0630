"""Choosing for a launch: the best shapes among those that fit the job's hosts."""

from collections.abc import Awaitable, Callable

from trainshape import launch
from trainshape.catalog.selector import Selector
from trainshape.catalog.views import Views
from trainshape.domain.errors import FailedPrecondition, Reason
from trainshape.domain.findings import Finding, Severity
from trainshape.domain.jobs import SelectionRequest
from trainshape.selection.ranking import Answer, Choice
from trainshape.slots import ResolvedSlots


async def select_for_launch(
    selector: Selector,
    views: Views,
    request: SelectionRequest,
    resolve_slots: Callable[[], Awaitable[ResolvedSlots]],
    request_id: str,
) -> tuple[Answer, ResolvedSlots]:
    job, max_alternatives, max_staleness = request
    # The caller's own mistakes come first, so that they are not logged as gaps in the catalog.
    view = views.confirmed_within(max_staleness) or await views.current()
    launch.check_accelerator(job, (await view.lookup()).reference.accelerators)
    slots = await resolve_slots()

    fits = launch.fits_on(slots)
    while True:
        (answer,) = await selector.select([job], request_id, max_staleness)
        sound = [each for each in answer.choices if not _errors(each)]
        if fitting := [each for each in sound if fits(each.version.snapshot)]:
            return answer._replace(choices=fitting[: 1 + max_alternatives]), slots
        if not answer.stale:
            on_hosts = [each for each in answer.choices if fits(each.version.snapshot)]
            if on_hosts or not sound:
                raise _impossible((on_hosts or answer.choices)[0])
            raise launch.none_fits([choice.version for choice in sound], slots)
        # Like a miss, this refusal is never stale: a smaller shape may have been added since.
        max_staleness = 0


def _errors(choice: Choice) -> list[Finding]:
    return [each for each in choice.faults if each.severity is Severity.ERROR]


def _impossible(choice: Choice) -> FailedPrecondition:
    name, errors = choice.version.name, _errors(choice)
    return FailedPrecondition(
        Reason.IMPOSSIBLE_SHAPE,
        f"{name} can't run, and no other shape for this job fits the hosts. {errors[0]}",
        {"name": name, "codes": ", ".join(each.code for each in errors)},
    )
