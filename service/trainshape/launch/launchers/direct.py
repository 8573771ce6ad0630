"""No launcher: the command runs once on each node, and starts that node's processes itself."""

from collections.abc import Sequence

from trainshape.launch.script import Rendezvous

ADVICE_WHEN_TOO_LARGE = "shorten the command"


def environment(rendezvous: Rendezvous, node_rank: str) -> dict[str, str]:
    return {
        "MASTER_ADDR": rendezvous.master_addr,
        "MASTER_PORT": str(rendezvous.master_port),
        "NNODES": str(rendezvous.node_count),
        "NODE_RANK": node_rank,
        "NPROC_PER_NODE": str(rendezvous.processes_per_node),
    }


def argv(rendezvous: Rendezvous, node_rank: str) -> list[str]:
    return []


def run(command: Sequence[str]) -> list[str]:
    return ["python", *command] if command[0] == "-m" else list(command)
