"""Turns a model into a graph of its layers, without changing it.

As little as possible is traced: a layer stays a call of the user's own module, with its hooks and its control flow.
Tracing freezes `self.training`, so there is one graph for each mode.
"""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import fx, nn

from hpcpar.config.errors import InputError
from hpcpar.runtime.randomness import host_state

PREFIX = "model."  # of every name in a graph
_KNOWN = ("torchvision.", "hpcpar.models.")


class Holder(nn.Module):
    """The root of the graphs. Tracing stores its constants here, and calls the model with its default arguments."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Any) -> Any:
        return self.model(inputs)


def trace(holder: Holder, cuts: Collection[str], parts: int) -> dict[bool, fx.Graph]:
    """The graphs for training (True) and evaluation. They look inside a module only if a cut may have to lie there."""
    model = holder.model
    needed = {".".join(name.split(".")[:depth]) for name in cuts for depth in range(name.count(".") + 1)} | {""}
    sizes = {name: sum(p.numel() for p in module.parameters()) for name, module in model.named_modules()}
    large = {name for name, size in sizes.items() if size > sizes[""] / 2}
    # No tracer notices every branch on a value, so smaller modules are opened only where their code is known.
    known = {name for name, module in model.named_modules() if type(module).__module__.startswith(_KNOWN)}
    finer = large | {name for name in known if sizes[name] > sizes[""] / (2 * parts)}
    was_training = model.training
    try:
        for opened in () if cuts else [finer] * (finer != large) + [large]:
            with suppress(InputError):
                return _graphs(holder, needed | opened)
        return _graphs(holder, needed)
    finally:
        model.train(was_training)


def _graphs(holder: Holder, opened: set[str]) -> dict[bool, fx.Graph]:
    graphs = {}
    for training in (True, False):
        holder.model.train(training)
        tracer = _Tracer(opened)
        attributes = [(module, dict(vars(module))) for module in holder.model.modules()]
        randomness = host_state()
        try:
            with torch.enable_grad(), _refusing_type_checks():
                graphs[training] = tracer.trace(holder)
            if host_state() != randomness:
                raise ValueError("it draws random numbers that do not depend on its input, which would be drawn once")
            for module, before in attributes:
                if changed := [key for key, value in vars(module).items() if before.get(key) is not value]:
                    raise ValueError(f"it sets self.{changed[0]}, which would be set once")
        except Exception as error:
            for module, before in attributes:
                vars(module).clear()
                vars(module).update(before)
            raise InputError(
                f"The forward of {type(holder.model).__name__} cannot be split into stages: {error}. Move that code "
                "into a submodule, which then runs as it is, or give the model as an nn.Sequential.",
                "parallel.pipeline",
            ) from None
    return graphs


@contextmanager
def _refusing_type_checks() -> Iterator[None]:
    """A traced value is no tensor and no tuple, so `isinstance` would silently choose the wrong branch."""
    plain = builtins.isinstance

    def checking(value: Any, kind: Any) -> bool:
        if plain(value, fx.Proxy) and not plain(value, kind):
            caller = sys._getframe(1)
            module = caller.f_globals.get("__name__", "")
            ours = module == __name__ or module.partition(".")[0] in ("torch", *sys.stdlib_module_names)
            if not ours or caller.f_code.co_name == "is_tensor":
                raise ValueError("it branches on the type of a value")
        return plain(value, kind)

    builtins.isinstance = checking
    try:
        yield
    finally:
        builtins.isinstance = plain


class _Proxy(fx.Proxy):
    """fx's own records `a += b` as `a = a + b`, which other names for `a` would not see."""


def _in_place(operation: Any) -> Any:
    # Not the operator itself: fx would write `a += b` again, and so rebind an `a` that is a number.
    def augmented(first: Any, second: Any) -> Any:
        return operation(first, second)

    return lambda self, other: self.tracer.create_proxy("call_function", augmented, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"):
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))


def _nesting() -> int:
    """How many autocast blocks we are in. One that switches it off shows in nothing else."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, opened: set[str]) -> None:
        super().__init__()
        self._opened = {f"{PREFIX}{name}".rstrip(".") for name in opened}

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if not torch.is_grad_enabled() or _nesting():
            raise ValueError("it has a no_grad or autocast block, which tracing would drop")
        return _Proxy(node, self)

    def call_module(self, m: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call(m, self.path_of_module(m), forward, args, kwargs)

    def _call(self, module: nn.Module, name: str, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        if type(module).forward is nn.Sequential.forward and not hooked and len(args) == 1:
            # By position, not through fx, which would give a module that appears twice the same name both times.
            value = args[0]
            for key, child in module._modules.items():
                if child is not None:
                    value = self._call(child, f"{name}.{key}", child.forward, (value,), {})
            return value
        if hooked and f"{name}." == PREFIX:
            raise ValueError("it has hooks of its own")
        if name in self._opened and not hooked and not self.is_leaf_module(module, name):
            return forward(*args, **kwargs)
        return self.create_proxy("call_module", name, args, kwargs)
