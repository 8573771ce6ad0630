"""PlanLaunch: resolve the slots, select among the shapes that fit them, and plan."""

import re

from trainshape import launch
from trainshape.catalog.selector import Answer, Selector
from trainshape.catalog.views import Views
from trainshape.domain.errors import refuse
from trainshape.server.calls import Call
from trainshape.server.plan_pool import PlanPool
from trainshape.slots import ResolvedSlots
from trainshape.slots.syntax import max_hosts_in
from trainshape.v1.launch_pb2 import PlanLaunchRequest
from trainshape.v1.slots_pb2 import ResolveSlotsRequest
from trainshape.wire import launch as wire
from trainshape.wire.limits import limit_violations
from trainshape.wire.selection import read_ask, write_answer
from trainshape.wire.slots import read_slots

# Each is a few milliseconds of planning.
_INLINE_POOL_BYTES = 2048
_INLINE_REQUEST_BYTES = 16_384
_INLINE_HOSTS = 256
_INLINE_SLOTS_PER_HOST = 99
_INLINE_RANKS = 256

_WIDE_HOST = re.compile(r"[:=][ \t]*[0-9]{3}")
_PATTERN = re.compile(r"[^\s@]+")


async def plan_launch(
    request: PlanLaunchRequest, call: Call, selector: Selector, views: Views, pool: PlanPool
) -> bytes:
    # The caller's own mistakes come first: they must not be logged as a gap in the catalog.
    script = wire.read_script(request)
    refuse(limit_violations(request.job, "job."))
    job, max_alternatives, max_staleness = read_ask(request.job)
    view = views.confirmed_within(max_staleness) or await views.current()
    launch.check_accelerator(job, (await view.lookup()).reference.accelerators)
    large = is_large_pool(request.slots)
    slots = await pool.run(read_slots, request.slots, large=large)

    (answer,) = await selector.select([job], call.request_id, max_staleness)
    fitting = _fitting(answer, slots)
    if not fitting.choices and answer.stale:
        # Like a miss, this refusal is never stale: a smaller shape may have been added since.
        (answer,) = await selector.select([job], call.request_id)
        fitting = _fitting(answer, slots)
    if not fitting.choices:
        raise launch.none_fits([choice.version for choice in answer.choices], slots)

    selection = write_answer(fitting, max_alternatives, call.request_id)
    ranks = fitting.choices[0].version.snapshot.total_accelerators
    large = large or ranks > _INLINE_RANKS or call.request_bytes > _INLINE_REQUEST_BYTES
    return await pool.respond(wire.plan_launch, selection, slots, script, large=large)


def _fitting(answer: Answer, slots: ResolvedSlots) -> Answer:
    fits = launch.fits_on(slots)
    return answer._replace(choices=[each for each in answer.choices if fits(each.version.snapshot)])


def is_large_pool(request: ResolveSlotsRequest) -> bool:
    """Whether resolving it may hold up other calls. A few bytes can name a million slots."""
    if request.ByteSize() > _INLINE_POOL_BYTES or _WIDE_HOST.search(request.hostfile):
        return True
    if any(host.slot_count > _INLINE_SLOTS_PER_HOST for host in request.pool):
        return True
    patterns = _PATTERN.findall(f"{request.hostfile} {request.include} {request.exclude}")
    return sum(max_hosts_in(each) for each in patterns if "[" in each) > _INLINE_HOSTS
