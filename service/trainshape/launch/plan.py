"""A launch plan: nodes, ranks and warnings."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainshape.domain.errors import limit_exceeded
from trainshape.domain.records import Message
from trainshape.domain.snapshots import Snapshot
from trainshape.launch.fit import take
from trainshape.launch.launchers import LAUNCHERS
from trainshape.launch.mesh import Axis, mesh_axes
from trainshape.launch.script import DEFAULT_PORT, Rendezvous, Script
from trainshape.slots.resolve import HasHosts, ResolvedSlots

_MAX_RANKS = 131_072
_MAX_COMMAND_MIB = 64


class Node(NamedTuple):
    """One host's part in the job."""

    hostname: str
    node_rank: int
    slots: tuple[int, ...]
    """By local rank."""
    env: Mapping[str, str]
    argv: Sequence[str]
    shell: str
    """`env` and `argv` as one line for a POSIX shell."""


class Rank(NamedTuple):
    """One process of the job."""

    rank: int
    hostname: str
    slot: int
    local_rank: int


@dataclass(frozen=True)
class LaunchPlan:
    """What to run on each node, and which rank ends up where."""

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
    version_name: str, snapshot: Snapshot | Message, slots: HasHosts, script: Script
) -> LaunchPlan:
    """Lay a shape out on the first of `slots` that fit it, and write each node's command."""
    snapshot, slots = Snapshot.of(snapshot), ResolvedSlots.of(slots)
    axes = mesh_axes(snapshot)
    if snapshot.total_accelerators > _MAX_RANKS:
        raise limit_exceeded(
            f"{version_name} has {snapshot.total_accelerators:,} ranks; "
            f"the limit for a launch is {_MAX_RANKS:,}"
        )
    used = take(snapshot, slots)
    shared_env = {"TRAINSHAPE_VERSION": version_name} | {
        f"TRAINSHAPE_{name.upper()}": str(axes[name].size if name in axes else 1)
        for name in ("tp", "cp", "pp", "ep")
    }
    warnings = list(_warnings(snapshot, axes["tp"].size, slots))
    return LaunchPlan(list(_nodes(used, shared_env, script)), axes, warnings)


def _nodes(used: ResolvedSlots, shared_env: dict[str, str], script: Script) -> Iterator[Node]:
    master, width = next((name, len(slots)) for name, slots in used.hosts.items())
    port = script.master_port or DEFAULT_PORT
    rendezvous = Rendezvous(len(used.hosts), width, master, port, used.world_info)
    launcher = LAUNCHERS[script.launcher]
    command = launcher.escape(script.command)
    quoted_command = shlex.join(command)
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in shared_env.items())
    for node_rank, (hostname, slots) in enumerate(used.hosts.items()):
        mask = ",".join(map(str, slots))
        argv = launcher.argv(rendezvous, str(node_rank))
        shell = f"CUDA_VISIBLE_DEVICES={mask} {assignments} {shlex.join(argv)} {quoted_command}"
        if node_rank == 0:
            _check_size(shell, len(used.hosts), launcher.ADVICE_WHEN_TOO_LARGE)
        env = {"CUDA_VISIBLE_DEVICES": mask} | shared_env
        yield Node(hostname, node_rank, slots, env, argv + command, shell)


def _check_size(shell: str, node_count: int, advice: str) -> None:
    """Refuse, from its first node, a plan whose commands would take gigabytes."""
    # A node holds its command twice: as `env` and `argv`, and as `shell`.
    mebibytes = 2 * len(shell.encode(errors="replace")) * node_count / 2**20
    if mebibytes > _MAX_COMMAND_MIB:
        raise limit_exceeded(
            f"the commands of {node_count:,} nodes would take {mebibytes:,.0f} MiB, over the "
            f"limit of {_MAX_COMMAND_MIB} MiB; {advice}"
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
