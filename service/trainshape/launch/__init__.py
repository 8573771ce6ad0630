"""From a shape and resolved slots to each node's command and each rank's place."""

from trainshape.launch.commands import Launcher, Script
from trainshape.launch.fit import check_accelerator, fits_on, none_fits
from trainshape.launch.mesh import Axis
from trainshape.launch.plan import LaunchPlan, Node, Rank, plan_launch

__all__ = [
    "Axis",
    "LaunchPlan",
    "Launcher",
    "Node",
    "Rank",
    "Script",
    "check_accelerator",
    "fits_on",
    "none_fits",
    "plan_launch",
]
