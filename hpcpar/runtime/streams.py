"""Copies between the host and a GPU, through pinned memory and on streams of their own, beside the computation.

torch's allocator lends memory in the order of the stream that asked for it. So a side stream that touches memory of
the computing stream first waits for that stream, and memory that a side stream asked for is marked with its user.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map_only


def upload(batch: Any, device: torch.device) -> Any:
    """A batch on the GPU. The copy waits for no computation, so it runs while the GPU is still at the last step."""
    computing, copying = torch.cuda.current_stream(device), _side_stream(device, "batches")

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor
        pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(copying):
            result = pinned.to(device, non_blocking=True)
        result.record_stream(computing)
        return result

    batch = tree_map_only(torch.Tensor, copy, batch)
    computing.wait_stream(copying)
    return batch


class Staging:
    """Takes one exchange through the host, for gloo, which cannot send from a GPU's memory."""

    def __init__(self, device: torch.device) -> None:
        """Make it once all that is to be sent has been queued, and all that is to be filled has been allocated."""
        self._device = device
        self._stream = _side_stream(device, "transfers")
        self._stream.wait_stream(torch.cuda.current_stream(device))

    @staticmethod
    def buffer(like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def to_host(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Contiguous copies, for all of which the host waits once."""
        with torch.cuda.stream(self._stream):
            copies = [self.buffer(tensor).copy_(tensor.detach(), non_blocking=True) for tensor in tensors]
        if copies:
            self._stream.synchronize()
        return copies

    def to_device(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Fill each target from its buffer. What was queued since the exchange began runs on meanwhile."""
        with torch.cuda.stream(self._stream):
            for target, buffer in copies:
                target.copy_(buffer, non_blocking=True)
        torch.cuda.current_stream(self._device).wait_stream(self._stream)


@cache
def _side_stream(device: torch.device, purpose: Literal["batches", "transfers"]) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # the computation is soon waiting for these copies
