"""Best-fit decreasing for lengths that mostly differ, with numpy doing the work for each sample.

It gives the very batches of `best_fit`, where ties go to the batch that was opened first.

Samples are placed a *band* at a time: lengths so close that the longest is under twice the
shortest. A *snug* batch, whose room is itself within the band, can take just one of them. Going
down the lengths, each sample takes the snug batch that last came to fit, as a closing bracket
takes the last opening one, so a whole band is matched at once. The samples that find no snug batch
go to the *roomy* ones, many neighbours at a time.
"""

from array import array
from bisect import bisect_left, bisect_right
from heapq import heappop, heappush

import numpy as np

from trainshape.batching.arrays import Integers, Lengths, ranges, running_total, stable_order

# A batch that waits for shorter samples is one integer, which sorts by room and then by number.
_ROOM = 32
_NUMBER = 0xFFFF_FFFF
# Bands of short samples span this part of their longest: in a narrow one, few batches turn snug.
_NARROW = 16


def place_by_bands(descending: Lengths, budget: int) -> tuple[Lengths, int]:
    """The batch of each sample, and the number of batches."""
    budget = min(budget, int(descending.sum(dtype=np.int64)))  # now it fits in 64 bits
    lengths = descending.data

    def first_within(room: int) -> int:
        return bisect_left(lengths, -room, key=lambda length: -length)

    starts, floors = [first_within(budget)], []
    while starts[-1] < len(lengths):
        longest = lengths[starts[-1]]
        each = budget // longest
        floors.append(budget // (each + 1) if each < _NARROW else longest - 1 - longest // _NARROW)
        starts.append(first_within(floors[-1]))

    batches = np.empty(len(lengths), np.int32)
    batches[: starts[0]] = np.arange(starts[0])  # those beyond the budget go alone
    packer = _Packer(budget, starts[0], floors)
    for band in range(len(floors)):
        span = slice(starts[band], starts[band + 1])
        batches[span] = packer.place(band, descending[span].astype(np.int64))
    return batches, packer.opened


class _Packer:
    def __init__(self, budget: int, opened: int, floors: list[int]) -> None:
        self.opened = opened
        self._budget = budget
        self._floors = floors  # each band's lengths are above its floor
        self._waiting: list[list[Integers]] = [[] for _ in floors]  # by the first band they may fit
        self._rooms, self._numbers = array("q"), array("q")  # roomy batches; the tightest is last

    def place(self, band: int, lengths: Integers) -> Integers:
        """The batch of each of this band's samples."""
        floor = self._floors[band]
        arrived = np.sort(np.concatenate([np.zeros(0, np.int64), *self._waiting[band]]))[::-1]
        self._waiting[band].clear()
        is_roomy = arrived >> _ROOM > lengths[0]
        self._add_roomy(arrived[is_roomy])
        snug = arrived[~is_roomy]

        batches = np.full(len(lengths), -1)
        unmatched = _unmatched(snug >> _ROOM, lengths)
        batches[unmatched], left = self._fill_roomy(lengths[unmatched], floor)
        is_snug = left >> _ROOM > floor
        snug = np.sort(np.concatenate([snug, left[is_snug]]))[::-1]

        rest = np.flatnonzero(batches < 0)
        taken, spare = np.split(snug[_match(snug >> _ROOM, lengths[rest])], [len(rest)])
        batches[rest] = taken & _NUMBER
        self._add_roomy(spare[::-1])
        self._wait(np.concatenate([left[~is_snug], taken - (lengths[rest] << _ROOM)]))
        return batches

    def _add_roomy(self, batches: Integers) -> None:
        self._rooms.frombytes((batches >> _ROOM).tobytes())
        self._numbers.frombytes((batches & _NUMBER).tobytes())

    def _wait(self, batches: Integers) -> None:
        batches.sort()
        end = len(batches)
        starts = (batches >> _ROOM).searchsorted(self._floors, side="right")
        for waiting, start in zip(self._waiting, starts.tolist(), strict=True):
            if start < end:
                waiting.append(batches[start:end])
                end = start

    def _fill_roomy(self, lengths: Integers, floor: int) -> tuple[Integers, Integers]:
        """Each sample's roomy or new batch, and the batches that are no longer roomy.

        A batch that turns snug spares one later sample from needing a roomy one. That sample gets
        -1, and is matched with the rest.
        """
        batches = np.full(len(lengths), -1)
        sums = running_total(lengths)
        # A batch is roomy for as long as the sample that it took would fit once more.
        before, twice, negated = sums.data, (sums[1:] + lengths).data, (-lengths).data
        rooms, numbers, budget = self._rooms, self._numbers, self._budget
        each = budget // (floor + 1)
        all_alike = len(lengths) and each * int(lengths[0]) <= budget
        taken, left, left_by_new = array("q"), array("q"), np.zeros(0, np.int64)
        spared = [count := len(lengths)]  # a heap of the first samples that snug batches fit
        start = 0
        while start < count:
            stop = spared[0]
            if stop <= start:
                heappop(spared)
                start += 1
                continue
            if rooms:
                room, number = rooms.pop(), numbers.pop()
            elif all_alike and stop == count and (width := (count - start - 1) // each):
                # Every new batch takes `each` samples, and has no room for another of this band.
                new = np.arange(self.opened, self.opened + width)
                end = start + width * each
                batches[start:end] = new.repeat(each)
                left_by_new = budget - np.diff(sums[start : end + 1 : each]) << _ROOM | new
                self.opened += width
                start = end
                continue
            else:
                room, number = budget, self.opened
                self.opened += 1
            bound = start + room // (floor + 1)
            last = bisect_right(twice, room + before[start], start, bound if bound < stop else stop)
            end = last + 1 if last < stop else stop
            taken.extend((start, end - start, number))
            room -= before[end] - before[start]
            start = end
            if last == stop:
                rooms.append(room)
                numbers.append(number)
            else:
                left.append(room << _ROOM | number)
                if room > floor:
                    heappush(spared, bisect_left(negated, -room, end))
        firsts, counts, takers = np.asarray(taken).reshape(-1, 3).T
        batches[ranges(firsts, counts)] = takers.repeat(counts)
        return batches, np.concatenate([left, left_by_new])


def _fitting(rooms: Integers, lengths: Integers) -> Integers:
    """How many rooms each length fits. Both descend."""
    return (-rooms).searchsorted(-lengths, side="right")


def _unmatched(rooms: Integers, lengths: Integers) -> Integers:
    """The samples that find all rooms that they fit taken by longer ones."""
    shortfall = np.arange(1, len(lengths) + 1) - _fitting(rooms, lengths)
    return np.flatnonzero(np.diff(np.maximum.accumulate(shortfall.clip(min=0)), prepend=0))


def _match(rooms: Integers, lengths: Integers) -> Integers:
    """The room that each sample takes, and then those left over, tightest first.

    Rooms are pushed on a stack as the lengths fall to them, and each sample pops one. At any one
    depth of the stack, pushes and pops take turns, so sorting both by depth pairs them.
    """
    pushed = np.full(len(rooms), len(rooms))
    pushed[: len(lengths)] = _fitting(rooms, lengths)
    popped = np.bincount(pushed, minlength=len(rooms) + 1).cumsum()[:-1]
    turns = np.arange(len(rooms))
    matches = np.empty(len(rooms), np.int64)
    matches[stable_order(pushed - turns)] = stable_order(turns + 1 - popped)
    return matches
