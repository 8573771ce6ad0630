"""With none of the later options, a plan is the one that the first release's own code makes."""

import json
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

PLAN_ALL = """
import hashlib, json, sys, trainshape
from trainshape.batching import plan_batches

print(trainshape.__file__)
for lengths, budget, options in json.load(sys.stdin):
    try:
        plan = plan_batches(lengths, budget, **options)
        batches = repr([tuple(batch) for batch in plan]).encode()
        print(hashlib.sha256(batches).hexdigest(), plan.efficiency)
    except ValueError as error:
        print(error.reason, error)
"""


def requests():
    draw = random.Random(0)
    # The long ones have enough different lengths to be placed by bands.
    for count in [*draw.choices(range(200), k=300), *[14_000] * 12]:
        budget = draw.choice([1, 10, 300, 70_000, 2**31 - 1] if count < 200 else [2**20, 2**31 - 1])
        share = draw.choice([0.02, 0.2, 0.5])
        drawn = (budget * share * draw.lognormvariate(0, 0.9) for _ in range(count))
        options = {
            "strategy": draw.choice(["BEST_FIT", "BEST_FIT", "QUEUE"]),
            "data_parallel_size": draw.choice([0, 2, 3, 8]),
            "warmup_steps": draw.choice([0, 0, 3]),
            "buffer_size": draw.choice([0, 1, 20]),
            "seed": draw.getrandbits(64),
            "allow_oversize": draw.random() < 0.9,
        }
        yield [min(1 + int(length), 2**31 - 1) for length in drawn], budget, options


@pytest.mark.slow
def test_plans_and_errors_are_those_of_the_release(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "releases/0001.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    asked = json.dumps(list(requests()))

    def plans(**env):
        command = [sys.executable, "-c", PLAN_ALL]
        printed = subprocess.check_output(command, input=asked, text=True, env=os.environ | env)
        where, *answers = printed.splitlines()
        assert where.startswith(str(tmp_path)) == bool(env)
        return answers

    released = plans(PYTHONPATH=str(tmp_path / "service"))
    assert sum(answer[0].isupper() for answer in released) < len(released) / 3, "mostly plans"
    assert plans() == released
