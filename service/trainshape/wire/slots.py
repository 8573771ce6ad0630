"""ResolveSlots, from its request to its response."""

from trainshape import slots
from trainshape.v1.slots_pb2 import ResolveSlotsRequest, ResolveSlotsResponse


def resolve_slots(request: ResolveSlotsRequest) -> ResolveSlotsResponse:
    resolved = read_slots(request)
    response = ResolveSlotsResponse(world_size=resolved.world_size, world_info=resolved.world_info)
    for hostname, kept in resolved.hosts.items():
        response.hosts.add(hostname=hostname, slots=kept)
    return response


def read_slots(request: ResolveSlotsRequest) -> slots.ResolvedSlots:
    return slots.resolve_slots(
        request.hostfile,
        pool=((host.hostname, host.slot_count) for host in request.pool),
        include=request.include,
        exclude=request.exclude,
        visible_devices=request.visible_devices if request.HasField("visible_devices") else None,
        num_nodes=request.num_nodes,
        num_gpus=request.num_gpus,
    )
