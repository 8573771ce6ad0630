import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from trainshape.batching import Strategy, plan_batches

LENGTHS = [1, *range(2, 64, 3), *[16] * 9]


@pytest.mark.skipif(find_spec("torch") is None, reason="torch is not installed")
@pytest.mark.parametrize("strategy", Strategy)
@pytest.mark.slow
def test_two_gloo_ranks_finish_together_and_see_each_sample_once(strategy, tmp_path):
    unsplit = len(plan_batches(LENGTHS, 64, strategy=strategy))
    assert unsplit % 2 == 1, "dealt out as they are, these batches would hang a rank"
    worker = [sys.executable, str(Path(__file__).with_name("worker.py"))]
    arguments = [(tmp_path / "rendezvous").as_uri(), strategy, json.dumps(LENGTHS)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([*worker, str(rank), *arguments], stdout=subprocess.PIPE, env=env)
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    for output in outputs:
        report = json.loads(output.splitlines()[-1])
        assert report == {"steps": (unsplit + 1) // 2, "tokens_seen": LENGTHS}
