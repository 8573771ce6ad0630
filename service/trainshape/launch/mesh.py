"""The axes of a shape's mesh, in Megatron-Core's default order: tp-cp-ep-dp-pp."""

from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument, Reason
from trainshape.domain.snapshots import Snapshot


class Axis(NamedTuple):
    """One axis of the mesh of ranks."""

    size: int
    stride: int
    """How far apart the world ranks of two neighbours on the axis are."""

    def position(self, rank: int) -> int:
        """Where a world rank stands on this axis."""
        return rank // self.stride % self.size


def mesh_axes(snapshot: Snapshot) -> dict[str, Axis]:
    """`tp`, `cp`, `dp` and `pp`; with expert parallelism, `ep` and `edp` too."""
    tp, pp, cp, ep = snapshot.trainer_sharding_scheme.degrees
    world = snapshot.total_accelerators
    # The catalog stores no such shape, but a library's caller may build one.
    positive = min(tp, pp, cp, ep, snapshot.node_count, snapshot.accelerator_count) > 0
    if not positive or world % (tp * cp * pp) or world % (ep * pp):
        message = f"tp={tp}, cp={cp}, pp={pp} and ep={ep} make no mesh of {world} ranks"
        raise InvalidArgument(Reason.INVALID_SNAPSHOT, message)
    stage = world // pp
    axes = {
        "tp": Axis(tp, 1),
        "cp": Axis(cp, tp),
        "dp": Axis(stage // (tp * cp), tp * cp),
        "pp": Axis(pp, stage),
    }
    if ep > 1:
        # Expert layers cut each pipeline stage a second way, in place of tp, cp and dp.
        axes |= {"ep": Axis(ep, 1), "edp": Axis(stage // ep, ep)}
    return axes
