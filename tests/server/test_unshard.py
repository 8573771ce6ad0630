"""PlanUnshard, through a real server."""

import pytest

from tests.support.catalogs import refused
from tests.unshard.cases import REBUILT, REFUSED, assert_is_the_error, assert_rebuilds, request_of
from trainshape.domain.errors import InvalidArgument
from trainshape.v1.unshard_pb2 import PlanUnshardRequest


@pytest.fixture(scope="module")
def planner(starter_server):
    return starter_server.client()


@pytest.mark.parametrize("case", REBUILT)
def test_rebuilds(planner, case):
    assert_rebuilds(planner.plan_unshard(request_of(case)), case)


@pytest.mark.parametrize("case", REFUSED)
def test_refuses(planner, case):
    with pytest.raises(InvalidArgument) as refusal:
        planner.plan_unshard(request_of(case))
    assert_is_the_error(refusal.value, case)


@pytest.mark.parametrize(
    ("dims", "position"), [("h \0", 2), ("h 💥", 2), ("x" * 100_000, 1024)], ids=range(3)
)
@pytest.mark.slow
def test_any_text_gets_a_position(planner, dims, position):
    with refused("INVALID_DIMS", f"position {position}:"):
        planner.plan_unshard(dims=dims, ranks=[{}])


@pytest.mark.slow
def test_the_most_ranks_and_one_more(planner):
    count = 131_072
    request = PlanUnshardRequest(dims="h[data_parallel_shard]")
    for rank in range(count):
        place = request.ranks.add().axes["data_parallel_shard"]
        place.rank, place.size = count - 1 - rank, count
    assert request.ByteSize() > 4 * 2**20
    (step,) = planner.plan_unshard(request).steps
    assert list(step.groups[0].inputs) == list(reversed(range(count)))
    request.ranks.add()
    with refused("LIMIT_EXCEEDED", "131,072"):
        planner.plan_unshard(request)


def test_takes_the_ranks_of_a_launch_as_they_are(planner):
    job = {"base_model": "meta-llama/Meta-Llama-3-70B", "accelerator_type": "H100"}
    ranks = planner.plan_launch(job=job, slots={"hostfile": "n[1-8]:8"}, command=["train.py"]).ranks
    dims = "h[tp] # cp:replicated dp:replicated pp:replicated"
    join = planner.plan_unshard(dims=dims, ranks=ranks).steps[-1]
    assert list(join.groups[0].inputs) == list(range(ranks[0].axes["tp"].size))
    with refused("MISPLACED_RANK"):
        planner.plan_unshard(dims=dims, ranks=ranks[::-1])


def test_grpcurl(starter_server, grpcurl):
    ranks = [{"axes": {"tp": {"rank": rank, "size": 4}}} for rank in (2, 0, 3, 1)]
    method = "trainshape.v1.PlanningService/PlanUnshard"
    response = grpcurl(starter_server.target, method, request={"dims": "h(tp)", "ranks": ranks})
    (step,) = response.json()["steps"]
    assert (step["op"], step["dim"], step["groups"]) == ("CONCAT", 0, [{"inputs": [1, 3, 0, 2]}])
