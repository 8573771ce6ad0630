"""The rules written as plainly as possible, and the cases that every way in must pass."""

import json
from pathlib import Path

import pytest

_CASES = [
    json.loads(line)
    for line in Path(__file__).with_name("cases.jsonl").read_text(encoding="utf-8").splitlines()
]
every_case = pytest.mark.parametrize("case", _CASES, ids=[case["name"] for case in _CASES])


def budget_at(request, batch):
    full, steps = request["token_budget"], request.get("warmup_steps", 0)
    step = batch // (request.get("data_parallel_size") or 1)
    initial = request.get("warmup_initial_tokens") or min(200, full)
    return initial + (full - initial) * step // steps if step < steps else full


def queue_batches(request):
    """The queue's batches, before any is split to fill the last step."""
    lengths, waiting, batches = request["sample_lengths"], [], []

    def take():
        batch, room = [], budget_at(request, len(batches))
        for sample in list(waiting):
            if not batch or lengths[sample] <= room:
                batch.append(sample)
                waiting.remove(sample)
                room -= lengths[sample]
        batches.append(batch)

    for sample in range(len(lengths)):
        waiting.append(sample)
        while (
            len(waiting) >= (request.get("buffer_size") or 500)
            and sum(lengths[held] for held in waiting) >= request["token_budget"]
        ):
            take()
    while waiting:
        take()
    return batches


def best_fit_loads(lengths, budget):
    """The tokens in each batch that best-fit decreasing makes."""
    loads = []
    for length in sorted(lengths, reverse=True):
        if fitting := [load for load in loads if load + length <= budget]:
            loads[loads.index(max(fitting))] += length
        else:
            loads.append(length)
    return loads


def counted(request, lengths):
    """What each of a batch's samples counts as."""
    multiple = request.get("pad_to_multiple_of") or 1
    rounded = [length + -length % multiple for length in lengths]
    return [max(rounded)] * len(rounded) if request.get("padded") else rounded


def fewest_batches(request, lengths):
    sizes, budget = sorted(counted(request | {"padded": False}, lengths)), request["token_budget"]
    if not request.get("padded"):
        return len(best_fit_loads(sizes, budget))
    batches = 0
    while sizes:
        del sizes[-(budget // sizes[-1] or 1) :]
        batches += 1
    return batches


def idle_share(request, batches):
    ranks, width = request.get("data_parallel_size") or 1, 6 * (request.get("hidden_size") or 4096)
    steps = {}
    for batch in batches:
        sizes = counted(request, [request["sample_lengths"][sample] for sample in batch.samples])
        costs = steps.setdefault(batch.optimizer_step, [0] * ranks)
        costs[batch.rank] += sum(size * (width + size) for size in sizes)
    waited = sum(max(costs) - sum(costs) / ranks for costs in steps.values())
    return waited / sum(map(max, steps.values())) if steps else 0


def check_promises(request, batches, efficiency):
    lengths, ranks = request["sample_lengths"], request.get("data_parallel_size") or 1
    held = sorted(sample for batch in batches for sample in batch.samples)
    assert held == list(range(len(lengths))), "each sample once"
    assert len(batches) % ranks == 0, "a batch for every rank"
    filled = offered = 0
    for number, batch in enumerate(batches):
        budget = budget_at(request, number)
        assert batch.samples, "no empty batch"
        assert (batch.step, batch.rank) == divmod(number, ranks)
        assert batch.tokens == sum(lengths[sample] for sample in batch.samples)
        padded = sum(counted(request, [lengths[sample] for sample in batch.samples]))
        assert padded <= budget or len(batch.samples) == 1, "within the budget"
        assert batch.padded_tokens == padded
        assert batch.oversize == (padded > request["token_budget"])
        filled += min(batch.tokens, budget)
        offered += budget
    assert efficiency == pytest.approx(filled / offered if offered else 0)


def check_case(case, plan):
    """`plan` takes a request's fields, and returns the batches and the efficiency."""
    if "error" in case:
        with pytest.raises(ValueError, match=case["error"].get("message_contains")) as raised:
            plan(case["request"])
        assert raised.value.reason == case["error"]["reason"]
        return
    batches, efficiency = plan(case["request"])
    check_promises(case["request"], batches, efficiency)
    if "batches" in case:
        assert [list(batch.samples) for batch in batches] == case["batches"]
    else:
        assert len(batches) <= case["max_batches"]
