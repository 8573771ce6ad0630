"""A launch plan: nodes, ranks and warnings."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument
from trainshape.domain.snapshots import Snapshot
from trainshape.launch.commands import Launcher, Script, launcher_argv, script_argv
from trainshape.launch.fit import take
from trainshape.launch.mesh import Axis, mesh_axes
from trainshape.slots import ResolvedSlots

_MAX_RANKS = 131_072
_MAX_COMMAND_MIB = 64


class Node(NamedTuple):
    hostname: str
    node_rank: int
    slots: tuple[int, ...]
    """By local rank."""
    env: Mapping[str, str]
    argv: Sequence[str]
    shell: str
    """`env` and `argv` as one line for a POSIX shell."""


class Rank(NamedTuple):
    rank: int
    hostname: str
    slot: int
    local_rank: int


@dataclass(frozen=True)
class LaunchPlan:
    nodes: Sequence[Node]
    axes: Mapping[str, Axis]
    """`axes["tp"].position(rank)` is a rank's place in its tensor-parallel group."""
    warnings: Sequence[str]

    def ranks(self) -> Iterator[Rank]:
        """Every process, by rank."""
        for node in self.nodes:
            first = node.node_rank * len(node.slots)
            for local_rank, slot in enumerate(node.slots):
                yield Rank(first + local_rank, node.hostname, slot, local_rank)


def plan_launch(
    version_name: str, snapshot: Snapshot, slots: ResolvedSlots, script: Script
) -> LaunchPlan:
    """Lay a shape out on the first of `slots` that fit it, and write each node's command."""
    axes = mesh_axes(snapshot)
    if snapshot.total_accelerators > _MAX_RANKS:
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"{version_name} has {snapshot.total_accelerators:,} ranks; "
            f"the limit for a launch is {_MAX_RANKS:,}",
        )
    used = take(snapshot, slots)
    shared_env = {"TRAINSHAPE_VERSION": version_name} | {
        f"TRAINSHAPE_{name.upper()}": str(axes[name].size if name in axes else 1)
        for name in ("tp", "cp", "pp", "ep")
    }
    warnings = list(_warnings(snapshot, axes["tp"].size, slots))
    return LaunchPlan(list(_nodes(used, shared_env, script)), axes, warnings)


def _nodes(used: ResolvedSlots, shared_env: dict[str, str], script: Script) -> Iterator[Node]:
    launcher_of = launcher_argv(script, used)
    command = script_argv(script)
    quoted_command = shlex.join(command)
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in shared_env.items())
    for node_rank, (hostname, slots) in enumerate(used.hosts.items()):
        mask = ",".join(map(str, slots))
        launcher = launcher_of(node_rank)
        shell = f"CUDA_VISIBLE_DEVICES={mask} {assignments} {shlex.join(launcher)} {quoted_command}"
        if node_rank == 0:
            _check_size(shell, len(used.hosts), script.launcher)
        env = {"CUDA_VISIBLE_DEVICES": mask} | shared_env
        yield Node(hostname, node_rank, slots, env, launcher + command, shell)


def _check_size(shell: str, node_count: int, launcher: Launcher) -> None:
    """Refuse, from its first node, a plan whose commands would take gigabytes."""
    # A node holds its command twice: as `env` and `argv`, and as `shell`.
    mebibytes = 2 * len(shell.encode(errors="replace")) * node_count / 2**20
    if mebibytes > _MAX_COMMAND_MIB:
        advice = "shorten the command"
        if launcher == Launcher.DEEPSPEED:
            advice = "DeepSpeed's lists every host on every node, so use TORCHRUN"
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"the commands of {node_count:,} nodes would take {mebibytes:,.0f} MiB, over the "
            f"limit of {_MAX_COMMAND_MIB} MiB; {advice}",
        )


def _warnings(snapshot: Snapshot, tp: int, slots: ResolvedSlots) -> Iterator[str]:
    if snapshot.accelerator_count % tp:
        yield (
            f"TP_CROSSES_NODES: tensor-parallel groups of {tp} span hosts of "
            f"{snapshot.accelerator_count} ranks, so each layer waits on the links between hosts"
        )
    if idle := slots.world_size - snapshot.total_accelerators:
        yield (
            f"UNUSED_SLOTS: the shape takes {snapshot.total_accelerators:,} of the "
            f"{slots.world_size:,} slots, and leaves {idle:,} idle"
        )
