"""The plug point that divides the global batch among replicas, its fixed variants, and the arithmetic of shares."""

from __future__ import annotations

from collections.abc import Sequence


def apportion(total: int, weights: Sequence[float], least: int = 0) -> list[int]:
    """Whole numbers in proportion to `weights` that always sum to `total`, none below `least` (largest remainders)."""
    free = list(range(len(weights)))
    while True:
        left, weight = total - least * (len(weights) - len(free)), sum(weights[index] for index in free)
        quotas = {index: left * weights[index] / weight for index in free}
        above = [index for index in free if quotas[index] >= least]
        if len(above) in (0, len(free)):
            break
        free = above
    parts = [max(int(quotas.get(index, 0)), least) for index in range(len(weights))]
    for index in sorted(free, key=lambda index: parts[index] - quotas[index])[: total - sum(parts)]:
        parts[index] += 1
    return parts


class Shares:
    """Equal shares, of a short last batch too. Every rank holds the same `sizes` at the same step."""

    def __init__(self, batch: int, replicas: int) -> None:
        self.sizes = tuple(apportion(batch, [1] * replicas))

    def divide(self, samples: int) -> Sequence[int]:
        """Each replica's number of consecutive samples, in a batch of this size."""
        return self.sizes if samples == sum(self.sizes) else apportion(samples, self.sizes)

    def start_epoch(self) -> None:
        pass

    def after_step(self, samples: int) -> None:
        """`samples` is how many this replica took."""


class FilledShares(Shares):
    """Equal shares that a short last batch fills one by one, so that its micro-batches are those of one process."""

    def divide(self, samples: int) -> Sequence[int]:
        parts = []
        for size in self.sizes:
            parts.append(min(size, samples))
            samples -= parts[-1]
        return parts
