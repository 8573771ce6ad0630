"""Optimizer steps of a fixed number of samples, each spread over the ranks by cost.

Within a step, a sample is its place among the step's samples, longest first.
"""

from array import array
from bisect import bisect_left, insort
from heapq import heapify, heappop, heappush, heapreplace

import numpy as np

from trainshape.batching.arrays import Groups, Integers, Lengths, longest_first, totals
from trainshape.batching.best_fit import place_few
from trainshape.batching.options import Budget, Options
from trainshape.domain.errors import InvalidArgument, Reason

# Ranks trade samples until they are this close, or each has tried this often on average.
_CLOSE_ENOUGH = 1.00001
_TRADES_A_RANK = 8

_Batch = list[int]
_Rank = list[_Batch]


def fixed_steps(lengths: Lengths, budget: Budget, options: Options) -> tuple[Groups, Integers]:
    """The batches, and the `step` at which each optimizer step starts or the last one ends."""
    size, whole = options.samples_per_step, options.ranks * options.accumulation
    if 0 < len(lengths) % size < whole:
        raise _not_enough(len(lengths) // size, len(lengths) % size, whole)
    samples, offsets, step_offsets = array("q"), array("q", [0]), array("q", [0])
    order = longest_first(lengths)
    order = order[np.argsort(order // size, kind="stable")]
    descending = lengths[order].data
    for start in range(0, len(lengths), size):
        step = _Step(descending[start : start + size].tolist(), budget, options)
        ranks = step.spread(start // size)
        for batches in zip(*ranks, strict=True):
            for batch in batches:
                samples.extend(batch)
                offsets.append(len(samples))
        step_offsets.append(step_offsets[-1] + len(ranks[0]))
    held = order[np.arange(len(lengths)) // size * size + samples]
    bounds = np.asarray(offsets)
    return Groups(held, bounds, totals(lengths[held], bounds)), np.asarray(step_offsets)


def _not_enough(step: int, samples: int, batches: int) -> InvalidArgument:
    return InvalidArgument(
        Reason.NOT_ENOUGH_SAMPLES,
        f"optimizer step {step} needs {batches} batches to be whole on every rank, but its samples "
        f"number only {samples}; add or drop samples, raise the budget or use fewer ranks",
    )


class _Step:
    def __init__(self, lengths: list[int], budget: Budget, options: Options) -> None:
        self._budget, self._options = budget.full, options
        width = 6 * budget.hidden_size
        self._costs = [length * (width + length) for length in lengths]
        # A sample beyond the budget fills a batch.
        oversize = lengths[0] > budget.full
        self._sizes = [min(length, budget.full) for length in lengths] if oversize else lengths

    def spread(self, number: int) -> list[_Rank]:
        """Each rank's batches. The fewest that the tokens need, or else as many as best fit."""
        options = self._options
        each = self._each(-(-sum(self._sizes) // self._budget))
        ranks = None if options.padded else self._spread_samples(each)
        if ranks is None:
            batches = self._padded() if options.padded else self._best_fit()
            tried, each = each, self._each(len(batches))
            if each * options.ranks > len(self._sizes):
                raise _not_enough(number, len(self._sizes), each * options.ranks)
            if each > tried and not options.padded:
                ranks = self._spread_samples(each)
            ranks = ranks or self._spread_batches(batches, each)
        if options.ranks > 1 and not options.padded:
            self._trade(ranks)
        if each > 1:
            # Sharded weights make ranks wait at every batch, so the costly ones should coincide.
            for batches in ranks:
                batches.sort(key=self._cost, reverse=True)
        return ranks

    def _each(self, batches: int) -> int:
        accumulation = self._options.accumulation
        return -(-batches // (self._options.ranks * accumulation)) * accumulation

    def _cost(self, batch: _Batch) -> int:
        if self._options.padded:
            return self._costs[batch[0]] * len(batch)
        return sum(map(self._costs.__getitem__, batch))

    def _spread_samples(self, each: int) -> list[_Rank] | None:
        """Give each sample to the least loaded rank with room. None if one fits nowhere."""
        sizes, costs, count = self._sizes, self._costs, self._options.ranks
        spare = len(sizes) - each * count  # beyond one for each batch
        if spare < 0:
            return None
        ranks: list[_Rank] = [[[] for _ in range(each)] for _ in range(count)]
        # Heaps: of each rank's batches, by tokens; of ranks, by cost; of those too full, by tokens.
        tokens = [[(0, batch) for batch in range(each)] for _ in range(count)]
        loads = [(0, rank) for rank in range(count)]
        full: list[tuple[int, int, int]] = []
        for sample, size in enumerate(sizes):
            most = self._budget - size if spare else 0
            while full and full[0][0] <= most:
                heappush(loads, heappop(full)[1:])
            while loads and (emptiest := tokens[loads[0][1]][0])[0] > most:
                heappush(full, (emptiest[0], *heappop(loads)))
            if not loads:
                return None
            (load, rank), (held, batch) = loads[0], emptiest
            ranks[rank][batch].append(sample)
            heapreplace(tokens[rank], (held + size, batch))
            heapreplace(loads, (load + costs[sample], rank))
            spare -= held > 0
        return ranks

    def _best_fit(self) -> list[_Batch]:
        batches: dict[int, _Batch] = {}
        for sample, batch in enumerate(place_few(self._sizes, self._budget)):
            batches.setdefault(batch, []).append(sample)
        return list(batches.values())

    def _padded(self) -> list[_Batch]:
        batches, start = [], 0
        while start < len(self._sizes):
            end = min(start + self._budget // self._sizes[start], len(self._sizes))
            batches.append(list(range(start, end)))
            start = end
        return batches

    def _spread_batches(self, batches: list[_Batch], each: int) -> list[_Rank]:
        """Halve the costliest batches until there are enough, and deal them to the ranks."""
        count = self._options.ranks
        heap = [(len(batch) == 1, -self._cost(batch), batch) for batch in batches]
        heapify(heap)
        while len(heap) < each * count:
            batch = heappop(heap)[2]
            for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
                heappush(heap, (len(half) == 1, -self._cost(half), half))
        ranks: list[_Rank] = [[] for _ in range(count)]
        loads = [(0, rank) for rank in range(count)]
        for negated, batch in sorted(entry[1:] for entry in heap):
            load, rank = heappop(loads)
            ranks[rank].append(batch)
            if len(ranks[rank]) < each:
                heappush(loads, (load - negated, rank))
        return ranks

    def _trade(self, ranks: list[_Rank]) -> None:
        """Lighten the most loaded rank by swapping samples with the least loaded that can help."""
        loads = sorted((sum(map(self._cost, batches)), rank) for rank, batches in enumerate(ranks))
        partner = 0
        for _ in range(_TRADES_A_RANK * len(ranks)):
            (low, taker), (high, giver) = loads[partner], loads[-1]
            # A rank with a single sample would only pass the excess on.
            if high <= low * _CLOSE_ENOUGH or sum(map(len, ranks[giver])) == 1:
                return
            if moved := self._swap(ranks[giver], ranks[taker], high - low):
                del loads[-1], loads[partner]
                insort(loads, (high - moved, giver))
                insort(loads, (low + moved, taker))
                partner = 0
            else:
                partner += 1

    def _swap(self, giver: _Rank, taker: _Rank, gap: int) -> int:
        """Make the swap that comes nearest to moving half of `gap`, and return what it moved."""
        sizes, costs = self._sizes, self._costs
        homes = {sample: batch for batch in giver for sample in batch}
        offers = sorted(homes, reverse=True)
        offer_sizes = [sizes[sample] for sample in offers]
        offer_costs = [costs[sample] for sample in offers]
        best, error = None, gap
        for batch in taker:
            room = self._budget - sum(map(sizes.__getitem__, batch))
            for sample in batch:
                fitting = bisect_left(offer_sizes, sizes[sample] + room + 1)
                above = bisect_left(offer_costs, costs[sample] + gap // 2, 0, fitting)
                for offer in above - 1, above:
                    if 0 <= offer < fitting:
                        off_by = abs(2 * (offer_costs[offer] - costs[sample]) - gap)
                        if off_by < error:
                            best, error = (offers[offer], sample, batch), off_by
        if best is None:
            return 0
        given, returned, batch = best
        homes[given][homes[given].index(given)] = returned
        batch[batch.index(returned)] = given
        return costs[given] - costs[returned]
