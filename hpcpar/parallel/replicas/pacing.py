"""The arithmetic of dynamic batch sizes: from the times of steps, the shares that make the slowest replica fastest.

A replica's step takes `fixed + each * share` seconds. Its present share and time give one equation, and the last change
of its share gives the other.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]

_GLANCE, _PLAINLY = 5, 1.5  # a replica that takes so much longer in each of so many steps is plainly slow
_WINDOWS = (10, 20, 45)  # of steps: the smaller a difference, the longer it takes to show
_SIGMAS = 4.5  # by which it must stand out from the noise
_WORTH_MOVING = 0.02  # the least gain in a step's time
_TELLING_CHANGE = 0.2  # of a share, for the fixed cost to be read from it
_MOST_FIXED = 0.5  # of a step. A slowdown can pass for a fixed cost, which would leave the shares stuck


def fastest_shares(
    batch: int, fixed: Sequence[float], each: Sequence[float], most: int | None, least: int = 1
) -> tuple[int, ...]:
    """Whole shares from `least` to `most` that sum to the batch, and whose slowest step is as short as can be."""
    most, start, slope = most or batch, np.asarray(fixed, float), np.asarray(each, float)

    def within(seconds: float) -> npt.NDArray[np.int64]:
        return np.clip((seconds - start) / slope, least, most).astype(np.int64)

    low, high = 0.0, float((start + slope * most).max())
    while batch - within(low).sum() > 2 * len(slope) and low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if within(middle).sum() <= batch else (low, middle)
    shares = within(low).tolist()
    queue = [(fixed[at] + each[at] * (share + 1), at) for at, share in enumerate(shares) if share < most]
    heapq.heapify(queue)
    for _ in range(batch - sum(shares)):
        seconds, at = heapq.heappop(queue)
        shares[at] += 1
        if shares[at] < most:
            heapq.heappush(queue, (seconds + each[at], at))
    return tuple(shares)


class Pacer:
    def __init__(self, sizes: Sequence[int], most: int | None, least: int = 1) -> None:
        self.sizes = tuple(sizes)
        self._bounds = most, least
        self._times: Array = np.empty((0, len(sizes)))  # of the last steps under these shares, for each replica
        self._fixed: Array = np.zeros(len(sizes))  # in samples, so that it holds when a replica slows down
        self._before: tuple[Array, Array] | None = None  # the last shares, and the times under them

    def observe(self, times: Array) -> tuple[int, ...]:
        """Take each replica's seconds of work in some more steps, and return the shares to go on with."""
        self._times = np.concatenate([self._times, times])[-_WINDOWS[-1] :]
        sizes = np.array(self.sizes, float)
        if self._before is not None and len(self._times) >= _GLANCE:
            self._learn_fixed_cost(*self._before, sizes, np.median(self._times, axis=0))
        if (usual := self._uneven_times()) is None:
            return self.sizes
        fixed = np.minimum(self._fixed, sizes * _MOST_FIXED / (1 - _MOST_FIXED))
        each = usual / (fixed + sizes)
        proposed = fastest_shares(sum(self.sizes), (fixed * each).tolist(), each.tolist(), *self._bounds)
        if (each * (fixed + proposed)).max() < (1 - _WORTH_MOVING) * usual.max():
            self.sizes, self._times, self._before = proposed, times[:0], (sizes, usual)
        return self.sizes

    def _uneven_times(self) -> Array | None:
        """Each replica's usual time of late, if they differ by more than noise would make them."""
        if len(self._times) < _GLANCE:
            return None
        usual = np.median(recent := self._times[-_GLANCE:], axis=0)
        if recent.min(0).max() > _PLAINLY * usual.min():
            return usual
        # From step to step, so that a lasting change does not count. 0.954 is the median jump at a spread of 1.
        noise = np.median(jumps := np.abs(np.diff(np.log(self._times), axis=0))) / 0.954
        noise *= 1 + 2 / math.sqrt(jumps.size)  # a few steps can look calm by chance
        for window in (window for window in _WINDOWS if window <= len(self._times)):
            usual = np.median(self._times[-window:], axis=0)
            error = 1.25 * noise * math.sqrt((1 - 1 / len(usual)) / window)  # of one median against the mean of all
            if math.log(usual.max()) - np.log(usual).mean() > _SIGMAS * error:
                return usual
        return None

    def _learn_fixed_cost(self, sizes_before: Array, times_before: Array, sizes: Array, times: Array) -> None:
        self._before = None
        for at in np.flatnonzero(np.abs(sizes / sizes_before - 1) > _TELLING_CHANGE):
            each = (times[at] - times_before[at]) / (sizes[at] - sizes_before[at])
            self._fixed[at] = max(times[at] / each - sizes[at], 0) if each > 0 else math.inf
