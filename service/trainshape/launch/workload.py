"""What every node of a shape runs, wherever it is."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainshape.domain.errors import limit_exceeded
from trainshape.domain.snapshots import Snapshot
from trainshape.launch.contradictions import check_command
from trainshape.launch.launchers import LAUNCHERS
from trainshape.launch.mesh import Axis, mesh_axes
from trainshape.launch.script import Rendezvous, Script
from trainshape.launch.trainers import trainer_args
from trainshape.launch.values import as_variables, fill, shape_values

_MAX_RANKS = 131_072


class Workload(NamedTuple):
    script: Script
    command: Sequence[str]
    """The script's, with what the shape adds to it."""
    env: Mapping[str, str]
    """The shape, as variables."""
    axes: Mapping[str, Axis]
    warnings: Sequence[str]

    def on_node(self, rendezvous: Rendezvous, node_rank: str) -> tuple[dict[str, str], list[str]]:
        """A node's variables, without a device mask, and its whole command line."""
        launcher = LAUNCHERS[self.script.launcher]
        env = {**self.env, **launcher.environment(rendezvous, node_rank)}
        return env, launcher.argv(rendezvous, node_rank) + launcher.run(self.command)


def workload_of(version_name: str, snapshot: Snapshot, script: Script) -> Workload:
    """Refuses a command that contradicts the shape, or that needs a value which it lacks."""
    axes = mesh_axes(snapshot)
    if snapshot.total_accelerators > _MAX_RANKS:
        raise limit_exceeded(
            f"{version_name} has {snapshot.total_accelerators:,} ranks; "
            f"the limit for a launch is {_MAX_RANKS:,}"
        )
    values = shape_values(version_name, snapshot)
    command = fill(script.command, values) if script.fill else list(script.command)
    warnings = check_command(version_name, snapshot, command)
    if script.trainer_args:
        added, left_out = trainer_args(version_name, snapshot, script, command)
        command += added
        warnings += left_out
    if snapshot.accelerator_count % (tp := axes["tp"].size):
        warnings.append(
            f"TP_CROSSES_NODES: tensor-parallel groups of {tp} span hosts of "
            f"{snapshot.accelerator_count} ranks, so each layer waits on the links between hosts"
        )
    return Workload(script, command, as_variables(values), axes, warnings)
