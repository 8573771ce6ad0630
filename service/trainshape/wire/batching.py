"""PlanBatches' messages, to and from the planner's values, and the limits on their sizes."""

from trainshape.batching import BatchPlan, Strategy
from trainshape.batching.arrays import Integers, Lengths
from trainshape.batching.options import Options
from trainshape.batching.plan import rows
from trainshape.domain.errors import limit_exceeded, refuse
from trainshape.v1.batching_pb2 import Batch, PlanBatchesRequest, PlanBatchesResponse
from trainshape.wire.limits import MAX_MESSAGE_BYTES, limit_violations

MAX_SAMPLES = 5_000_000

_USE_THE_LIBRARY = "plan fewer at a time, or use trainshape.batching, which has no such limit"
_SAMPLED_EVERY = 1000


def read_options(request: PlanBatchesRequest) -> Options:
    if (count := len(request.sample_lengths)) > MAX_SAMPLES:
        message = f"{count:,} samples are over the limit of {MAX_SAMPLES:,}; {_USE_THE_LIBRARY}"
        raise limit_exceeded(message)
    refuse(limit_violations(request))
    return Options(
        strategy=Strategy.QUEUE if request.strategy == request.QUEUE else Strategy.BEST_FIT,
        data_parallel_size=request.data_parallel_size,
        warmup_steps=request.warmup_steps,
        warmup_initial_tokens=request.warmup_initial_tokens,
        buffer_size=request.buffer_size,
        seed=request.seed,
        allow_oversize=request.allow_oversize,
        pad_to_multiple_of=request.pad_to_multiple_of,
        padded=request.padded,
        gradient_accumulation_steps=request.gradient_accumulation_steps,
        balance=request.balance,
        hidden_size=request.hidden_size,
        repack=request.repack,
        samples_per_step=request.samples_per_step,
    )


def check_batches_can_fit(tokens: Integers | Lengths, ranks: int) -> None:
    """Refuse batches with these `tokens` if their message is sure to be too large.

    Building millions of them to find out would take many seconds. Larger numbers take more bytes,
    so one batch of a single sample gives a lower bound for the thousand that follow it.
    """
    smallest = int(tokens.min()) if len(tokens) else 0
    firsts = range(0, len(tokens) - _SAMPLED_EVERY + 1, _SAMPLED_EVERY)
    batches = (Batch(samples=[each], tokens=smallest, step=each // ranks) for each in firsts)
    _check_size(PlanBatchesResponse(batches=batches).ByteSize() * _SAMPLED_EVERY)


def write_batches(plan: BatchPlan) -> PlanBatchesResponse:
    check_batches_can_fit(plan.tokens, plan.data_parallel_size)
    response = PlanBatchesResponse(
        token_budget=plan.token_budget, efficiency=plan.efficiency, idle_share=plan.idle_share
    )
    add = response.batches.add
    for samples, tokens, step, rank, oversize, padded_tokens, optimizer_step in rows(plan):
        add(
            samples=samples,
            tokens=tokens,
            step=step,
            rank=rank,
            oversize=oversize,
            padded_tokens=padded_tokens,
            optimizer_step=optimizer_step,
        )
    if response.ByteSize() <= MAX_MESSAGE_BYTES:
        return response
    if plan.optimizer_steps == plan.steps and (plan.padded_tokens == plan.tokens).all():
        # These only repeat other fields. The first release's largest answers must still fit.
        for batch in response.batches:
            batch.padded_tokens = batch.optimizer_step = 0
    _check_size(response.ByteSize())
    return response


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise limit_exceeded(
            f"the plan for these samples is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB for "
            f"a message; {_USE_THE_LIBRARY}"
        )
