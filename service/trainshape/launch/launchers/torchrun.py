"""PyTorch's `torchrun`, with a static rendezvous."""

import re
from collections.abc import Sequence

from trainshape.launch.script import Rendezvous

# What `string.Template` acts on when torchrun fills in its `local_rank` macro.
_MACRO = re.compile(r"\$(\$|local_rank\b|\{local_rank\})", re.ASCII)

ADVICE_WHEN_TOO_LARGE = "shorten the command"


def environment(rendezvous: Rendezvous, node_rank: str) -> dict[str, str]:
    return {}


def argv(rendezvous: Rendezvous, node_rank: str) -> list[str]:
    return [
        "torchrun",
        f"--nnodes={rendezvous.node_count}",
        f"--nproc-per-node={rendezvous.processes_per_node}",
        f"--node-rank={node_rank}",
        "--rdzv-backend=static",
        f"--master-addr={rendezvous.master_addr}",
        f"--master-port={rendezvous.master_port}",
    ]


def run(command: Sequence[str]) -> list[str]:
    escaped = [each.replace("$", "$$") if _MACRO.search(each) else each for each in command]
    # Without `--`, a script's option such as `--m` is taken for an abbreviation.
    return ["--module", "--", *escaped[1:]] if command[0] == "-m" else ["--", *escaped]
