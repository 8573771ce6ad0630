"""Trainer and TRL's SFTTrainer, on two gloo ranks, for three epochs of two steps to an update."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.ports import free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(find_spec("trl") is None, reason="trl is not installed"),
]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    worker = [sys.executable, str(Path(__file__).with_name("trainer_worker.py")), str(folder)]
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HOME": str(folder / "home"),
    }
    ranks = [subprocess.Popen(worker, env=env | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        assert [rank.wait(timeout=800) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{n}.json").read_text(encoding="utf-8")) for n in "01"]


@pytest.fixture(params=["Trainer", "SFTTrainer"])
def ranks(request, reports):
    return [report[request.param] for report in reports]


def epochs(ranks):
    """The batches of both ranks, for each epoch."""
    steps = len(ranks[0]["seen"]) // 3
    assert [len(rank["seen"]) for rank in ranks] == [3 * steps] * 2
    assert steps % 2 == 0, "whole optimizer steps"
    return [[b for rank in ranks for b in rank["seen"][n * steps :][:steps]] for n in range(3)]


def test_every_sample_is_seen_once_an_epoch(ranks):
    for batches in epochs(ranks):
        assert sorted(sample for batch in batches for sample in batch) == list(range(90))


def test_epochs_differ_in_which_samples_share_a_batch(ranks):
    first, second, third = ({frozenset(batch) for batch in each} for each in epochs(ranks))
    for one, other in (first, second), (second, third), (first, third):
        assert len(one & other) < len(one) / 10


@pytest.mark.parametrize("when", ["within epoch 2", "after epoch 1"])
def test_a_resume_gives_the_same_batches_and_weights(ranks, when):
    for rank in ranks:
        resumed = rank["resumed"][when]
        assert bool(2 * resumed["step"] % (len(rank["seen"]) // 3)) == when.startswith("within")
        assert resumed["seen"] == rank["seen"][2 * resumed["step"] :]
        assert resumed["weights"] == rank["weights"] == ranks[0]["weights"] != rank["untrained"]


def test_packed_logits_equal_unpacked_ones_thanks_to_position_ids(ranks):
    for rank in ranks:
        with_positions, without = rank["logit_errors"]
        assert with_positions < 1e-4
        assert without > 0.1


def test_being_sharded_a_second_time_fails_loudly(reports):
    for report in reports:
        assert ["would shard them again" in each for each in report["sharded_again"]] == [True] * 3


def test_epochs_advance_in_a_plain_loader_and_accelerate_can_skip_into_one(reports):
    first, second = reports[0]["plain"]["epochs"]
    assert first != second
    assert reports[0]["plain"]["rest_of_second"] == second[2:]
