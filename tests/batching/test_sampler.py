import json
from itertools import islice

import pytest

from trainshape.batching import TokenBudgetSampler

LENGTHS = [1 + number * number % 211 for number in range(300)]


def new(rank=0, lengths=LENGTHS, **options):
    options = {"data_parallel_size": 2, "gradient_accumulation_steps": 3, "balance": True} | options
    return TokenBudgetSampler(lengths, 512, rank=rank, **options)


def epoch(sampler, number):
    sampler.set_epoch(number)
    return list(sampler)


@pytest.mark.parametrize("options", [{}, {"padded": True}, {"repack": False}])
def test_every_epoch_is_as_long_and_has_each_sample_once(options):
    ranks = [new(rank, **options) for rank in range(2)]
    steps = len(ranks[0])
    for number in range(5):
        first, second = (epoch(rank, number) for rank in ranks)
        assert len(first) == len(second) == steps
        assert sorted(sample for batch in first + second for sample in batch) == list(range(300))
        assert first == list(ranks[1].plan.for_rank(0))


def test_epochs_follow_each_other_unless_one_is_set():
    sampler = new()
    passes = [list(sampler), list(sampler), list(sampler)]
    assert passes == [epoch(sampler, number) for number in range(3)]
    assert passes[0] != passes[1] == epoch(sampler, 1) != list(new(seed=1))


def test_a_pass_that_was_left_early_starts_again():
    sampler = new()
    next(iter(sampler))
    assert list(sampler) == list(new())


def test_an_epoch_ends_with_its_last_batch_though_the_reader_asks_no_further():
    sampler = new()
    list(islice(sampler, len(sampler)))
    assert list(sampler) == epoch(new(), 1)


@pytest.mark.parametrize("done", [0, 5, len(new())])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_any_rank_resumes_from_one_state(done, sets_epoch):
    saved, resumed = new(rank=0), new(rank=1)
    saved.set_epoch(1)
    list(islice(saved, done))
    resumed.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert resumed.state_dict() == saved.state_dict()
    if sets_epoch:
        resumed.set_epoch(1)
    iter(resumed)  # as a loader with workers does
    assert list(resumed) == epoch(new(rank=1), 1)[done:]
    assert list(resumed) == epoch(new(rank=1), 2)


def test_a_loader_that_read_ahead_says_how_far_training_got():
    saved, resumed = new(), new()
    batches = list(saved)
    resumed.load_state_dict(saved.state_dict(batches_done=3))
    assert list(resumed) == batches[3:]
    with pytest.raises(ValueError, match="an epoch has only"):
        saved.state_dict(batches_done=len(saved) + 1)


@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"data_parallel_size": 3}, {"lengths": LENGTHS[1:]}, {"balance": False}]
)
def test_the_state_of_another_sampler_is_refused(other):
    with pytest.raises(ValueError, match="skip others"):
        new().load_state_dict(new(**other).state_dict())


def test_going_back_to_epoch_0_does_not_silently_drop_a_restored_place():
    sampler = new()
    sampler.load_state_dict(sampler.state_dict() | {"epoch": 2, "batches_done": 4})
    with pytest.raises(ValueError, match="restored place in epoch 2"):
        sampler.set_epoch(0)
    assert epoch(sampler, 3) == epoch(new(), 3)


@pytest.mark.parametrize(("rank", "message"), [(None, "this process's rank"), (2, "no rank 2")])
def test_a_rank_is_required_and_must_exist(rank, message):
    with pytest.raises(ValueError, match=message):
        new(rank)
