"""From a shape and resolved slots to each node's command and each rank's place."""

from trainshape.launch._commands import Launcher, Script
from trainshape.launch._fit import check_accelerator, fits_on, none_fits
from trainshape.launch._mesh import Axis
from trainshape.launch._plan import LaunchPlan, Node, Rank, plan_launch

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
