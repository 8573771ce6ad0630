"""PlanLaunch's messages, to and from the planner's values."""

from trainshape import launch
from trainshape.domain.errors import InvalidArgument
from trainshape.slots import ResolvedSlots
from trainshape.v1.launch_pb2 import PlanLaunchRequest, PlanLaunchResponse
from trainshape.v1.selection_pb2 import SelectShapeResponse
from trainshape.wire.limits import MAX_CHARACTERS, MAX_MESSAGE_BYTES
from trainshape.wire.resources import by_number, read_snapshot

_MAX_ARGUMENTS = 10_000
_LAUNCHERS = by_number(launch.Launcher, PlanLaunchRequest.Launcher) | {0: launch.Launcher.TORCHRUN}


def read_script(request: PlanLaunchRequest) -> launch.Script:
    if request.launcher not in _LAUNCHERS:
        message = f"launcher must be {' or '.join(launch.Launcher)}, not {request.launcher}"
        raise InvalidArgument("INVALID_LAUNCH", message)
    if len(request.command) > _MAX_ARGUMENTS:
        message = f"command has {len(request.command):,} items; the limit is {_MAX_ARGUMENTS:,}"
        raise InvalidArgument("LIMIT_EXCEEDED", message)
    command = tuple(request.command)
    for index, argument in enumerate(command):
        if len(argument) > MAX_CHARACTERS:
            raise InvalidArgument(
                "LIMIT_EXCEEDED",
                f"command[{index}] has {len(argument):,} characters; "
                f"the limit is {MAX_CHARACTERS:,}",
            )
    return launch.Script(command, _LAUNCHERS[request.launcher], request.master_port)


def plan_launch(
    selection: SelectShapeResponse, slots: ResolvedSlots, script: launch.Script
) -> PlanLaunchResponse:
    """The response for a shape that has been selected, and that fits `slots`."""
    version = selection.version
    plan = launch.plan_launch(version.name, read_snapshot(version.snapshot), slots, script)
    response = PlanLaunchResponse(selection=selection, warnings=plan.warnings)
    for node in plan.nodes:
        response.nodes.add(**node._asdict())
    for rank, hostname, slot, local_rank in plan.ranks():
        message = response.ranks.add(rank=rank, hostname=hostname, slot=slot, local_rank=local_rank)
        for name, axis in plan.axes.items():
            place = message.axes[name]
            place.rank, place.size = axis.position(rank), axis.size
    if (size := response.ByteSize()) > MAX_MESSAGE_BYTES:
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"the plan takes {size:,} bytes, over a message's limit of {MAX_MESSAGE_BYTES:,}; "
            "shorten the command or the hostnames",
        )
    return response
