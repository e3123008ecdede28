"""Cuts a model into stages. A cut is the name of the module that begins a stage; parameters keep their names."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn

from hpcpar.config.errors import InputError, suggest
from hpcpar.parallel.pipeline.tracing import PREFIX, Holder, trace
from hpcpar.runtime.randomness import Dice

KEY = "parallel.pipeline.split"


class Layers:
    """A model as a sequence of layers."""

    def __init__(self, model: nn.Module, cuts: Collection[str] = (), parts: int = 1) -> None:
        """`cuts` are the cuts that the user named. Without them, it looks deep enough to balance so many `parts`."""
        modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
        for name in cuts:
            if name not in modules:
                raise InputError(f"The model has no module {name}. {suggest(name, modules)}", KEY)
        self.holder = Holder(model)
        self._nodes = {
            mode: [node for node in graph.nodes if node.op != "get_attr"]
            for mode, graph in trace(self.holder, cuts, parts).items()
        }
        self._starts: dict[bool, dict[str, int]] = {mode: {} for mode in self._nodes}  # where each module first runs
        self._last_use: dict[fx.Node, int] = {}
        for mode, nodes in self._nodes.items():
            for at, node in enumerate(nodes):
                self._last_use.update(dict.fromkeys(node.all_input_nodes, at))
                if node.op == "call_module":
                    for name in itertools.accumulate(str(node.target).split("."), "{}.{}".format):
                        self._starts[mode].setdefault(name.removeprefix(PREFIX), at)

    def candidates(self, learning: bool) -> list[str]:
        """The cuts that part no buffer from one of its uses. With `learning`, those that give each stage parameters."""
        usable = []
        for mode, nodes in self._nodes.items():
            states = [self._state(node) for node in nodes]
            last_use = {id(tensor): at for at, state in enumerate(states) for tensor in state}
            names, busy_until, learnt = set(), 1, False
            for at, (node, state) in enumerate(zip(nodes, states, strict=True)):
                name, learns = str(node.target).removeprefix(PREFIX), any(isinstance(t, nn.Parameter) for t in state)
                begins = node.op == "call_module" and self._starts[mode][name] == at
                if begins and at > busy_until and (not learning or (learns and learnt)):
                    names.add(name)
                busy_until = max([busy_until, *(last_use[id(t)] for t in state if not isinstance(t, nn.Parameter))])
                learnt = learnt or learns
            usable.append(names)
        cuts: list[str] = []
        for name in sorted(usable[0] & usable[1], key=self._starts[True].__getitem__):
            if not cuts or self.position(name, False) > self.position(cuts[-1], False):
                cuts.append(name)
        return cuts

    def stretches(self, start: str | None, stop: str | None) -> list[str]:
        """Cuts that divide n layers into about the root of n stretches, for which recomputing holds the least."""
        first, end = self._span(start, stop, True)
        inner = [name for name in self.candidates(learning=True) if first < self.position(name) < end]
        size = round(math.sqrt(len(inner) + 1))
        return inner[size - 1 :: size]

    def shared_bytes(self, cuts: Sequence[str]) -> list[int]:
        """At each cut, the size of the trained weights that are used on both sides."""
        users, totals = self.users(cuts), [0] * len(cuts)
        for name, weight in self.holder.model.named_parameters():
            for cut in range(min(users[name]), max(users[name])):
                totals[cut] += weight.nbytes * weight.requires_grad
        return totals

    def divide(self, cuts: Sequence[str], training: bool) -> list[list[fx.Node]]:
        """Each chunk's nodes, less the input and the output."""
        nodes = self._nodes[training]
        starts = [1, *(self.position(name, training) for name in cuts), len(nodes) - 1]
        for name, (previous, start) in zip(cuts, itertools.pairwise(starts), strict=False):
            if start <= previous:
                raise InputError(f"The stage before {name} would be empty. List the cuts in the order they run.", KEY)
        return [nodes[start:stop] for start, stop in itertools.pairwise(starts)]

    def position(self, name: str, training: bool = True) -> int:
        if name not in self._starts[training]:
            raise InputError(f"{name} does not run in {'training' if training else 'evaluation'}. Cut elsewhere.", KEY)
        return self._starts[training][name]

    def users(self, cuts: Sequence[str]) -> dict[str, set[int]]:
        """The chunks that use each parameter, buffer and entry of the state_dict. What none uses is the first's."""
        model = self.holder.model
        named = {
            **model.state_dict(keep_vars=True),
            **dict(model.named_parameters(remove_duplicate=False)),
            **dict(model.named_buffers(remove_duplicate=False)),
        }
        by_tensor: dict[int, set[int]] = defaultdict(set)
        by_module: dict[str, set[int]] = {}
        for training in self._nodes:
            for chunk, nodes in enumerate(self.divide(cuts, training)):
                for node in nodes:
                    if node.op == "call_module":
                        by_module[str(node.target).removeprefix(PREFIX)] = {chunk}
                    for tensor in self._state(node):
                        by_tensor[id(tensor)].add(chunk)

        def chunks(name: str) -> set[int]:
            parents = (name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1))
            found = by_tensor.get(id(named[name])) or next((by_module[p] for p in parents if p in by_module), {0})
            if len(found) > 1 and not isinstance(named[name], nn.Parameter):
                message = f"Both sides of a cut would use, and perhaps update, the buffer {name}. Cut elsewhere."
                raise InputError(message, KEY)
            return found

        return {name: chunks(name) for name in named}

    def between(self, start: str | None, stop: str | None, dice: Dice | None) -> Stage:
        """The layers from one cut up to another. None is an end of the model."""
        return Stage(self.holder.model, {mode: self.graph(start, stop, mode, dice) for mode in self._nodes})

    def graph(self, start: str | None, stop: str | None, training: bool, dice: Dice | None = None) -> fx.GraphModule:
        nodes = self._nodes[training]
        first, end = self._span(start, stop, training)

        def crossing(at: int) -> list[fx.Node]:
            return [node for node in nodes[:at] if at == 1 or self._last_use.get(node, 0) >= at]

        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in crossing(first)}

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node)  # a weight or a constant, which each stage reads for itself
            return copies[node]

        def roll(layer: int) -> None:
            if dice:
                dice.roll(layer)

        for at, node in enumerate(nodes[first:end], first):
            if at == first or node.op == "call_module":
                graph.call_function(roll, (at,))
            copies[node] = graph.node_copy(node, copy_of)
        if stop is None:
            graph.node_copy(nodes[-1], copy_of)
        else:
            graph.output(tuple(copies[node] for node in crossing(end)))
        return fx.GraphModule(self.holder, graph)

    def _span(self, start: str | None, stop: str | None, training: bool) -> tuple[int, int]:
        first = 1 if start is None else self.position(start, training)
        return first, len(self._nodes[training]) - 1 if stop is None else self.position(stop, training)

    def _state(self, node: fx.Node) -> list[torch.Tensor]:
        """The parameters and buffers that a node uses."""
        used = [node] * (node.op == "call_module") + [arg for arg in node.all_input_nodes if arg.op == "get_attr"]
        tensors: list[torch.Tensor] = []
        for target in (str(each.target) for each in used):
            if target.startswith(PREFIX):
                value = attrgetter(target)(self.holder)
                parent, _, attribute = target.rpartition(".")
                if isinstance(value, nn.Module):
                    tensors += [*value.parameters(), *value.buffers()]
                elif attribute not in vars(attrgetter(parent)(self.holder)):  # a plain attribute is a constant
                    tensors.append(value)
        return tensors


class Stage:
    """Some layers of a model. It follows the model between training and evaluation."""

    def __init__(self, model: nn.Module, graphs: dict[bool, fx.GraphModule]) -> None:
        self._model = model
        self._graphs = graphs

    def to(self, device: torch.device) -> Stage:
        """Move the constants that tracing found. The model's own tensors are there already."""
        for graph in self._graphs.values():
            graph.to(device)
        return self

    def modules(self) -> Iterator[nn.Module]:
        return self._graphs[self._model.training].modules()

    def __call__(self, *values: Any) -> Any:
        return self._graphs[self._model.training].forward(*values)
