"""PlanLaunch: resolve the slots, select among the shapes that fit them, and plan."""

from trainshape import launch
from trainshape.catalog.selector import Selector
from trainshape.catalog.views import Views
from trainshape.domain.errors import refuse
from trainshape.server.calls import Call
from trainshape.server.plan_pool import PlanPool
from trainshape.v1.launch_pb2 import PlanLaunchRequest
from trainshape.v1.slots_pb2 import ResolveSlotsRequest
from trainshape.wire import launch as wire
from trainshape.wire.limits import limit_violations
from trainshape.wire.selection import read_ask, write_answer
from trainshape.wire.slots import read_slots

# Each is a few milliseconds of planning.
_INLINE_BYTES = 2048
_INLINE_RANKS = 256


def is_large_pool(request: ResolveSlotsRequest) -> bool:
    """A range can name 65,536 hosts in a few bytes."""
    texts = (request.hostfile, request.include, request.exclude)
    return request.ByteSize() > _INLINE_BYTES or any("[" in text for text in texts)


async def plan_launch(
    request: PlanLaunchRequest, call: Call, selector: Selector, views: Views, pool: PlanPool
) -> bytes:
    script = wire.read_script(request)
    refuse(limit_violations(request.job, "job."))
    job, max_alternatives, max_staleness = read_ask(request.job)
    view = views.confirmed_within(max_staleness) or await views.current()
    launch.check_accelerator(job, (await view.lookup()).reference.accelerators)
    large = is_large_pool(request.slots)
    slots = await pool.run(read_slots, request.slots, large=large)
    (answer,) = await selector.select([job], call.request_id, max_staleness)
    choices = launch.fitting(answer.choices, slots, lambda choice: choice.version)
    selection = write_answer(answer._replace(choices=choices), max_alternatives, call.request_id)
    large = large or choices[0].version.snapshot.total_accelerators > _INLINE_RANKS
    return await pool.respond(wire.plan_launch, selection, slots, script, large=large)
