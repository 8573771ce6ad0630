import copy
import random

import numpy as np
import pytest

from tests.batching import reference
from trainshape.batching import DynamicBatchSizeBuffer, TextBatchingQueue

TORCH = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("torch", "torch bfloat16")]


@pytest.fixture(params=["list", "numpy", *TORCH])
def convert(request):
    if request.param == "list":
        return list
    if request.param == "numpy":
        return lambda values: np.array(values, np.int8)
    torch = pytest.importorskip("torch", reason="torch is not installed")
    dtype = torch.bfloat16 if "bfloat16" in request.param else torch.int64
    return lambda values: torch.tensor(values, dtype=dtype)


def item(length, name=None):
    return {"input_ids": [7] * length, "name": name}


def names(batch):
    return [sample["name"] for sample in batch]


def test_a_padded_stream_is_batched_by_the_rule(convert):
    lengths = [1, 257, *random.Random(0).choices(range(1, 300), k=80)]
    queue = TextBatchingQueue(500, buffer_size=8, bsz_warmup_steps=6, bsz_warmup_init_mbtoken=50)
    batches = []
    for name, length in enumerate(lengths):
        mask = convert([0] * (300 - length) + [1] * length)
        queue.put_item({"input_ids": convert([7] * 300), "attention_mask": mask, "name": name})
        while queue.is_full_filled():
            batches.append(names(queue.get_micro_batch(len(batches))))
    while not queue.empty():
        batches.append(names(queue.get_micro_batch(len(batches))))
    request = {"sample_lengths": lengths, "token_budget": 500, "buffer_size": 8}
    request |= {"warmup_steps": 6, "warmup_initial_tokens": 50}
    assert batches == reference.queue_batches(request)


@pytest.mark.parametrize("key", ["input_ids", "attention_mask"])
@pytest.mark.parametrize("values", [[1] * 257, [[1] * 257]], ids=["flat", "a batch of one"])
def test_a_length_comes_from_either_key(convert, key, values):
    buffer = DynamicBatchSizeBuffer()
    buffer.append({key: convert(values)})
    assert buffer.total_token_count == 257


@pytest.mark.parametrize(
    ("bad", "message"),
    [({"text": "hello"}, "needs attention_mask"), ({"attention_mask": [0, -9]}, "sums to -9")],
)
def test_an_item_without_a_length_is_refused_and_changes_nothing(bad, message):
    queue = TextBatchingQueue(10)
    with pytest.raises(ValueError, match=message):
        queue.put_item(bad)
    assert queue.empty()


def test_taken_items_count_until_the_flush():
    buffer = DynamicBatchSizeBuffer()
    for name, length in enumerate([30, 40, 20, 5]):
        buffer.append(item(length, name))
    assert names(buffer.get_samples(50)) == [0, 2]
    assert names(buffer.get_samples(50)) == [3]
    assert (len(buffer), buffer.total_token_count) == (4, 95)
    buffer.flush()
    assert (len(buffer), buffer.total_token_count) == (1, 40)
    with pytest.raises(ValueError, match="within 10 tokens"):
        buffer.get_samples(10, force=False)
    buffer.flush()
    assert names(buffer.get_samples(10)) == [1]


class PlainBuffer:
    """Looks at every sample in turn."""

    def __init__(self):
        self.held, self.taken, self.cursor = [], set(), 0

    def take(self, budget, force):
        batch, total = [], 0
        while self.cursor < len(self.held) and total < budget:
            name, length = self.held[self.cursor]
            self.cursor += 1
            if total + length <= budget or (force and total == 0):
                batch.append(name)
                total += length
        self.taken.update(batch)
        return batch

    def flush(self):
        self.held = [entry for entry in self.held if entry[0] not in self.taken]
        self.cursor = 0


@pytest.mark.parametrize(("seed", "flushes"), [(0, 0.5), (1, 0.5), (2, 0.05), (3, 0.005)])
def test_any_order_of_calls_matches_a_plain_buffer(seed, flushes):
    source, buffer, plain = random.Random(seed), DynamicBatchSizeBuffer(), PlainBuffer()
    for turn in range(1500):
        for number in range(source.randrange(5)):
            length = source.randrange(20)
            buffer.append(item(length, (turn, number)))
            plain.held.append(((turn, number), length))
        budget, force = source.randrange(1, 40), source.random() < 0.5
        if expected := plain.take(budget, force):
            assert names(buffer.get_samples(budget, force)) == expected
        else:
            with pytest.raises(ValueError, match="no sample"):
                buffer.get_samples(budget, force)
        if source.random() < flushes:
            buffer.flush()
            plain.flush()
        assert len(buffer) == len(plain.held)
        assert buffer.total_token_count == sum(length for _, length in plain.held)


@pytest.mark.parametrize(("step", "budget"), [(0, 200), (5, 600), (10, 1000), (11, 1000)])
def test_the_budget_follows_the_recorded_step(step, budget):
    queue = TextBatchingQueue(1000, bsz_warmup_steps=10)
    queue._step = step
    assert queue.get_cur_token_micro_bsz() == budget


def test_a_warm_up_from_no_tokens_starts_with_one_sample():
    queue = TextBatchingQueue(10, bsz_warmup_steps=2, bsz_warmup_init_mbtoken=0)
    for name in "ab":
        queue.put_item(item(1, name))
    assert names(queue.get_micro_batch(0)) == ["a"]


def test_an_empty_queue_gives_no_batch():
    with pytest.raises(ValueError, match="no sample"):
        TextBatchingQueue(10).get_micro_batch(0)


@pytest.mark.parametrize("wrong", [{"token_micro_bsz": 0}, {"bsz_warmup_init_mbtoken": -1}])
def test_a_budget_that_makes_no_sense_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        TextBatchingQueue(**{"token_micro_bsz": 10} | wrong)


def test_a_copy_of_a_queue_resumes_where_it_was():
    queue = TextBatchingQueue(10)
    for name, length in enumerate([6, 6, 4, 4]):
        queue.put_item(item(length, name))
    assert names(queue.get_micro_batch(0)) == [0, 2]
    for each in copy.deepcopy(queue), queue:
        assert names(each.get_micro_batch(1)) == [1, 3]
