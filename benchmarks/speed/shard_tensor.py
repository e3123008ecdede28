"""NVIDIA PhysicsNeMo's ShardTensor on the convolution stack."""

from __future__ import annotations

import torch
from physicsnemo.domain_parallel import ShardTensor, register_custom_ops
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from benchmarks.speed.plain import train
from benchmarks.speed.rank import Rank


def tiles(rank: Rank) -> None:
    if not torch.cuda.is_available():  # or else importing it has done so
        register_custom_ops()
    rank.join()
    mesh = init_device_mesh(rank.device.type, (rank.size,))
    convolutions = rank.model[:-2]  # it has no rule for an adaptive pool, which to one pixel is a mean

    def forward(half: torch.Tensor) -> torch.Tensor:
        shape = (*half.shape[:2], rank.case.size, rank.case.size)
        image = ShardTensor.from_local(half, mesh, (Shard(2),), "chunk", shape)  # the way that needs no messages
        return convolutions(image).mean((2, 3)).full_tensor()

    train(rank, forward, rank.halves())
