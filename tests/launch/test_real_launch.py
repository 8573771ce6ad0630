"""The planned shell lines, run by the real launchers: two nodes of two processes, over gloo."""

import json
from pathlib import Path

import pytest
from google.protobuf import json_format

from tests.launch.processes import launch_response, loopback_hostfile, needs, run_nodes
from tests.support.ports import free_port
from trainshape.launch import Launcher, Script
from trainshape.slots import resolve_slots

pytestmark = pytest.mark.slow

WORKER = str(Path(__file__).with_name("worker.py"))
ARGUMENTS = [
    "--",
    "two  words",
    'it\'s "quoted"',
    "$(touch substituted)",
    "`touch substituted`; $HOME * \\",
    "",
    "naïve ✓",
    # Options of the launchers, whole and cut short.
    *("--m", "--master_port=1", "--nnodes", "-h"),
    # torchrun's own macros.
    *("cost $$5 or $6", "out/${local_rank}", "$local_rank", "$$local_rank", "$local_ranks"),
]


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(Launcher.TORCHRUN, marks=needs("torch")),
        pytest.param(Launcher.DEEPSPEED, marks=needs("torch", "deepspeed")),
    ],
)
def test_the_launcher_starts_the_planned_job(launcher, tmp_path):
    scheme = {"tensor_parallelism": 2}
    snapshot = {"node_count": 2, "accelerator_count": 2, "trainer_sharding_scheme": scheme}
    plan = launch_response(
        snapshot,
        resolve_slots(loopback_hostfile(2, 8), include="127.0.0.1:4,6@127.0.0.2:1-3"),
        Script([WORKER, *ARGUMENTS], launcher, free_port()),
    )
    text = json_format.MessageToJson(
        plan, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    (tmp_path / "plan.json").write_text(text, encoding="utf-8")

    run_nodes([node.shell for node in plan.nodes], tmp_path)

    reports = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(4)]
    assert [report["mask"] for report in reports] == ["4,6", "4,6", "1,2", "1,2"]
    assert [report["sums"]["tp"] for report in reports] == [11, 11, 1100, 1100]
    assert [report["sums"]["dp"] for report in reports] == [101, 1010, 101, 1010]
    for rank, report in enumerate(reports):
        added = [f"--local_rank={rank % 2}"] if launcher is Launcher.DEEPSPEED else []
        assert report["argv"] == added + ARGUMENTS
    assert not (tmp_path / "substituted").exists()


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(Launcher.TORCHRUN, marks=needs("torch")),
        pytest.param(Launcher.DEEPSPEED, marks=needs("torch", "deepspeed")),
        Launcher.DIRECT,
    ],
)
def test_a_module_gets_its_arguments(launcher, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "train.py").write_text(
        "import json, sys; json.dump([__spec__.name, *sys.argv[1:]], open('seen.json', 'w'))"
    )
    script = Script(["-m", "package.train", *ARGUMENTS], launcher, free_port())
    snapshot = {"node_count": 1, "accelerator_count": 1}
    (node,) = launch_response(snapshot, resolve_slots(loopback_hostfile(1, 1)), script).nodes
    run_nodes([node.shell], tmp_path)
    added = ["--local_rank=0"] if launcher is Launcher.DEEPSPEED else []
    assert json.loads((tmp_path / "seen.json").read_text()) == ["package.train", *added, *ARGUMENTS]


def test_a_failed_node_fails_the_run_and_stops_the_others(tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)\[None, 3\].*node 1\nbroken"):
        run_nodes(["sleep 60", "echo broken; exit 3"], tmp_path)
