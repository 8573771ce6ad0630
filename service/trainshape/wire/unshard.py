"""PlanUnshard: from its request to the planner, and from a plan to its response."""

from trainshape import unshard
from trainshape.v1.unshard_pb2 import PlanUnshardRequest, PlanUnshardResponse


def plan_unshard(request: PlanUnshardRequest) -> PlanUnshardResponse:
    """Answer the RPC. The planner checks the limits of the fields that it reads."""
    plan = unshard.plan_unshard(
        request.dims,
        request.ranks,
        sequence_lengths=request.sequence_lengths,
        fused_parts={name: parts.weights for name, parts in request.fused_parts.items()},
        true_sizes=request.true_sizes,
    )
    return plan_to_proto(plan)


def plan_to_proto(plan: unshard.Plan) -> PlanUnshardResponse:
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
        )
        for group in step.groups:
            message.groups.add(inputs=group)
    return response
