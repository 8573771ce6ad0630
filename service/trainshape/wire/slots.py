"""ResolveSlots' messages, to and from the planner's values."""

from typing import Any

from trainshape.slots import ResolvedSlots
from trainshape.v1.slots_pb2 import ResolveSlotsRequest, ResolveSlotsResponse


def read_slots(request: ResolveSlotsRequest) -> dict[str, Any]:
    """The keywords of `resolve_slots`, which are named as the request's fields are."""
    pool = ((host.hostname, host.slot_count) for host in request.pool)
    return {field.name: value for field, value in request.ListFields()} | {"pool": pool}


def write_slots(slots: ResolvedSlots) -> ResolveSlotsResponse:
    response = ResolveSlotsResponse(world_size=slots.world_size, world_info=slots.world_info)
    for hostname, kept in slots.hosts.items():
        response.hosts.add(hostname=hostname, slots=kept)
    return response
