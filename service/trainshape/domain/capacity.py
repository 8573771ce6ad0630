"""The pools that a caller has, with what is free in them and what it costs."""

import math
from collections.abc import Iterable

from trainshape.domain.errors import check_not_negative, invalid_request
from trainshape.domain.records import Record
from trainshape.domain.snapshots import Snapshot


class Capacity(Record, frozen=True):
    accelerator_type: str = ""
    free_nodes: int | None = None
    """None means any number."""
    accelerators_per_node: int = 0
    price_per_accelerator_hour: float = 0.0

    def holds(self, snapshot: Snapshot) -> bool:
        return (
            self.accelerator_type == snapshot.accelerator_type
            and (self.free_nodes is None or self.free_nodes >= snapshot.node_count)
            and not 0 < self.accelerators_per_node < snapshot.accelerator_count
        )


def check_capacity(pools: Iterable[Capacity], *, needs_prices: bool) -> None:
    for index, pool in enumerate(pools):
        path, price = f"capacity[{index}]", pool.price_per_accelerator_hour
        if not pool.accelerator_type.strip():
            raise invalid_request(f"{path}.accelerator_type is required")
        check_not_negative(f"{path}.free_nodes", pool.free_nodes or 0)
        check_not_negative(f"{path}.accelerators_per_node", pool.accelerators_per_node)
        if not 0 <= price < math.inf:
            raise invalid_request(f"{path}.price_per_accelerator_hour can't be {price}")
        if needs_prices and not price:
            raise invalid_request(f"CHEAPEST needs a price on every pool, and {path} has none")
