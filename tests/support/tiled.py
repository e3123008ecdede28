"""Runs a module on tiles and whole in the same process, and compares all that comes out."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import hpcpar.parallel.spatial.rules  # noqa: F401
from hpcpar.parallel.regions import cut
from hpcpar.parallel.spatial.halo import gather
from hpcpar.parallel.spatial.tensor import TiledTensor, Tiling, explaining


def tiling_of(world, grid, fuse=1):
    return Tiling(world.everyone, grid, fuse)


def scatter(whole, tiling):
    axes = len(tiling.grid)
    dims, extent = range(-axes, 0), whole.shape[-axes:]
    return tiling.wrap(cut(whole, dims, tiling.box(extent)).clone(), dims, extent)


def largest_error(model, image, tiling, tolerance=1e-9, once=False):
    """Outputs, gradients of the weights and the input, and running statistics; then outputs in evaluation.

    Returns the largest error, and whether the output was still tiled. Raises if the error is above the tolerance, which
    is relative for tensors with values above 1. With `once`, only the first rank runs the whole model.
    """
    results = []
    for tiled in (True,) if once and tiling.group.index else (False, True):
        net, x = copy.deepcopy(model).double().train(), image.clone().requires_grad_()
        torch.manual_seed(1)
        with explaining(net):
            outputs = [
                leaf for leaf in tree_leaves(net(scatter(x, tiling) if tiled else x.clone())) if leaf is not None
            ]
            stayed_tiled = all(isinstance(output, TiledTensor) for output in outputs)
            outputs = [gather(output) for output in outputs]
            seeded = torch.Generator().manual_seed(2)
            loss = sum(
                (each * torch.randn(each.shape, generator=seeded, dtype=torch.float64)).sum() for each in outputs
            )
            if loss.requires_grad:
                (loss / tiling.group.size if tiled else loss).backward()
            with torch.no_grad():
                evaluated = [
                    gather(leaf) for leaf in tree_leaves(net.eval()(scatter(x, tiling) if tiled else x.clone()))
                ]
        gradients = {name: p.grad for name, p in [("input", x), *net.named_parameters()] if p.grad is not None}
        if tiled:
            gradients = {name: tiling.group.all_reduce(gradient.contiguous()) for name, gradient in gradients.items()}
        numbered = {f"output {at}": value for at, value in enumerate([*outputs, *evaluated])}
        results.append({**numbered, **gradients, **dict(net.named_buffers())})

    expected, found = results[0], results[-1]
    if once:  # the gradients are the same on all ranks, but the rest must be held to the first rank's whole model
        expected = {name: value if name in gradients else value.detach().clone() for name, value in expected.items()}
        tiling.group.broadcast([value for name, value in expected.items() if name not in gradients])
    assert found.keys() == expected.keys()
    worst = 0.0
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        if value.numel() and value is not found[name]:
            error = float(
                (found[name].double() - value.double()).abs().max().detach()
                / value.detach().double().abs().max().clamp(min=1)
            )
            assert error <= tolerance, f"{name} differs by {error}"
            worst = max(worst, error)
    return worst, stayed_tiled
