"""An unshard plan as its message."""

from trainshape.unshard import Plan
from trainshape.v1.unshard_pb2 import PlanUnshardResponse


def write_unshard(plan: Plan) -> PlanUnshardResponse:
    response = PlanUnshardResponse()
    for step in plan.steps:
        message = response.steps.add(
            axis=step.axis,
            op=step.op.name,
            dim=step.dim,
            dim_name=step.dim_name,
            part_weights=step.part_weights,
            sequence_lengths=step.sequence_lengths,
            size=step.size,
            part_copies=step.part_copies,
            part_groups=step.part_groups,
        )
        for group in step.groups:
            message.groups.add(inputs=group)
    return response
