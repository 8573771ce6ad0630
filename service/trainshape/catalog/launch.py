"""Choosing for a launch: the best shapes among those that fit the job's hosts."""

from collections.abc import Awaitable, Callable

from trainshape import launch
from trainshape.catalog.selector import Selector
from trainshape.catalog.views import Views
from trainshape.domain.jobs import SelectionRequest
from trainshape.selection.ranking import Answer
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
        if fitting := [each for each in answer.choices if fits(each.version.snapshot)]:
            return answer._replace(choices=fitting[: 1 + max_alternatives]), slots
        if not answer.stale:
            raise launch.none_fits([choice.version for choice in answer.choices], slots)
        # Like a miss, this refusal is never stale: a smaller shape may have been added since.
        max_staleness = 0
