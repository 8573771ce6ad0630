"""DeepSpeed's launcher for one node."""

from collections.abc import Sequence

from trainshape.domain.errors import limit_exceeded
from trainshape.launch.script import Rendezvous

# Linux's MAX_ARG_STRLEN, less the closing NUL.
_MAX_ARGUMENT = 131_071

ADVICE_WHEN_TOO_LARGE = "DeepSpeed's lists every host on every node, so use TORCHRUN"


def environment(rendezvous: Rendezvous, node_rank: str) -> dict[str, str]:
    return {}


def argv(rendezvous: Rendezvous, node_rank: str) -> list[str]:
    world_info = f"--world_info={rendezvous.world_info}"
    if len(world_info) > _MAX_ARGUMENT:
        raise limit_exceeded(
            f"DeepSpeed's --world_info would take {len(world_info):,} bytes, and Linux starts no "
            f"program with an argument over {_MAX_ARGUMENT:,}; use TORCHRUN"
        )
    return [
        *("python", "-u", "-m", "deepspeed.launcher.launch"),
        world_info,
        f"--node_rank={node_rank}",
        f"--master_addr={rendezvous.master_addr}",
        f"--master_port={rendezvous.master_port}",
    ]


def run(command: Sequence[str]) -> list[str]:
    return ["--module", "--", *command[1:]] if command[0] == "-m" else ["--", *command]
