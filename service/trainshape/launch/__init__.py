"""From a shape and resolved slots to each node's command and each rank's place.

Snapshots, versions, jobs, accelerators and slots may be the messages that the client returns.
"""

from trainshape.launch.fit import check_accelerator, fits_on, none_fits
from trainshape.launch.mesh import Axis
from trainshape.launch.plan import LaunchPlan, Node, Rank, plan_launch
from trainshape.launch.script import Script
from trainshape.v1.enums import Launcher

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
