"""PlanLaunch's messages, to and from the planner's values."""

from trainshape.domain.errors import InvalidArgument, Reason, limit_exceeded, refuse
from trainshape.domain.jobs import SelectionRequest
from trainshape.launch import Launcher, LaunchPlan, Script
from trainshape.v1.messages import (
    PlanJobRequest,
    PlanLaunchRequest,
    PlanLaunchResponse,
    SelectShapeResponse,
)
from trainshape.wire.limits import MAX_CHARACTERS, MAX_MESSAGE_BYTES, limit_violations
from trainshape.wire.selection import read_selection

_MAX_ARGUMENTS = 10_000
_LAUNCHERS = {PlanLaunchRequest.Launcher.Value(each): each for each in Launcher}


def read_launch(request: PlanLaunchRequest | PlanJobRequest) -> tuple[Script, SelectionRequest]:
    launcher = _LAUNCHERS.get(request.launcher or PlanLaunchRequest.TORCHRUN)
    if launcher is None:
        message = f"launcher must be {' or '.join(Launcher)}, not {request.launcher}"
        raise InvalidArgument(Reason.INVALID_LAUNCH, message)
    if len(request.command) > _MAX_ARGUMENTS:
        message = f"command has {len(request.command):,} items; the limit is {_MAX_ARGUMENTS:,}"
        raise limit_exceeded(message)
    for index, argument in enumerate(request.command):
        if len(argument) > MAX_CHARACTERS:
            problem = f"has {len(argument):,} characters; the limit is {MAX_CHARACTERS:,}"
            raise limit_exceeded(f"command[{index}] {problem}")
    script = Script(
        tuple(request.command),
        launcher,
        request.master_port,
        getattr(request, "master_addr", ""),
        request.fill,
        request.trainer_args,
        request.job.lora_rank,
    )
    refuse(limit_violations(request.job, "job."))
    return script, read_selection(request.job)


def write_launch(selection: SelectShapeResponse, plan: LaunchPlan) -> PlanLaunchResponse:
    response = PlanLaunchResponse(selection=selection, warnings=plan.warnings)
    for node in plan.nodes:
        response.nodes.add(**node._asdict())
    for rank, hostname, slot, local_rank in plan.ranks():
        message = response.ranks.add(rank=rank, hostname=hostname, slot=slot, local_rank=local_rank)
        for name, axis in plan.axes.items():
            place = message.axes[name]
            place.rank, place.size = axis.position(rank), axis.size
    if (size := response.ByteSize()) > MAX_MESSAGE_BYTES:
        raise limit_exceeded(
            f"the plan takes {size:,} bytes, over a message's limit of {MAX_MESSAGE_BYTES:,}; "
            "shorten the command or the hostnames"
        )
    return response
