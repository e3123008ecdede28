"""Cuts a model into stages. A cut is the name of the module that begins a stage; parameters keep their names."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn

from hpcpar.config.errors import InputError, suggest
from hpcpar.parallel.pipeline.tracing import PREFIX, Holder, trace

KEY = "parallel.pipeline.split"


class Layers:
    """A model as a sequence of layers."""

    def __init__(self, model: nn.Module, cuts: Collection[str] = ()) -> None:
        """`cuts` are the cuts that the user named, if any."""
        modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
        for name in cuts:
            if name not in modules:
                raise InputError(f"The model has no module {name}. {suggest(name, modules)}", KEY)
        self.holder = Holder(model)
        self.graphs = trace(self.holder, cuts)
        self._nodes = {
            mode: [node for node in graph.nodes if node.op != "get_attr"] for mode, graph in self.graphs.items()
        }

    def candidates(self, learning: bool) -> list[str]:
        """The cuts that part no weight from one of its uses. With `learning`, those that give each stage parameters."""
        usable = []
        for nodes in self._nodes.values():
            last_use = {id(tensor): at for at, node in enumerate(nodes) for tensor in self._state(node)}
            names, seen, busy_until, learnt = [], set(), -1, False
            for at, node in enumerate(nodes):
                state = self._state(node)
                learns = any(tensor.requires_grad for tensor in state)
                if node.op == "call_module" and node.target not in seen:
                    if at > max(busy_until, 1) and (not learning or (learns and learnt)):
                        names.append(node.target.removeprefix(PREFIX))
                    seen.add(node.target)
                busy_until = max([busy_until, *(last_use[id(tensor)] for tensor in state)])
                learnt = learnt or learns
            usable.append(names)
        return [name for name in usable[0] if name in usable[1]]

    def divide(self, cuts: Sequence[str], training: bool) -> list[list[fx.Node]]:
        """Each stage's nodes, less the input and the output."""
        nodes = self._nodes[training]
        starts = [1, *(self.position(name, training) for name in cuts), len(nodes) - 1]
        for name, (previous, start) in zip(cuts, itertools.pairwise(starts), strict=False):
            if start <= previous:
                raise InputError(f"The stage before {name} would be empty. List the cuts in the order they run.", KEY)
        return [nodes[start:stop] for start, stop in itertools.pairwise(starts)]

    def position(self, name: str, training: bool = True) -> int:
        for at, node in enumerate(self._nodes[training]):
            if node.op == "call_module" and f"{node.target}.".startswith(f"{PREFIX}{name}."):
                return at
        raise InputError(f"{name} does not run in {'training' if training else 'evaluation'}. Cut elsewhere.", KEY)

    def owners(self, cuts: Sequence[str]) -> dict[str, int]:
        """The stage of every parameter, buffer and entry of the state_dict. What no stage uses is the first's."""
        model = self.holder.model
        named = {
            **model.state_dict(keep_vars=True),
            **dict(model.named_parameters(remove_duplicate=False)),
            **dict(model.named_buffers(remove_duplicate=False)),
        }
        by_tensor: dict[int, int] = {}
        by_module: dict[str, int] = {}
        for training in self.graphs:
            for stage, nodes in enumerate(self.divide(cuts, training)):
                for node in nodes:
                    if node.op == "call_module":
                        by_module[str(node.target).removeprefix(PREFIX)] = stage
                    for tensor in self._state(node):
                        if (other := by_tensor.setdefault(id(tensor), stage)) != stage:
                            name = next(name for name, value in named.items() if value is tensor)
                            message = f"Stages {other} and {stage} would both use {name}. Keep its uses in one stage."
                            raise InputError(message, KEY)

        def owner(name: str) -> int:
            parents = (name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1))
            return by_tensor.get(id(named[name]), next((by_module[p] for p in parents if p in by_module), 0))

        return {name: owner(name) for name in named}

    def stage(self, cuts: Sequence[str], index: int) -> Stage:
        return Stage(self.holder.model, {mode: self._subgraph(cuts, index, mode) for mode in self.graphs})

    def _subgraph(self, cuts: Sequence[str], index: int, training: bool) -> fx.GraphModule:
        stages, nodes = self.divide(cuts, training), self._nodes[training]

        def crossing(into: int) -> list[fx.Node]:
            earlier = [nodes[0], *itertools.chain(*stages[:into])]
            done = set(earlier)
            return [node for node in earlier if into == 0 or any(user not in done for user in node.users)]

        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in crossing(index)}

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node)  # a weight or a constant, which each stage reads for itself
            return copies[node]

        for node in stages[index]:
            copies[node] = graph.node_copy(node, copy_of)
        if index == len(cuts):
            graph.node_copy(nodes[-1], copy_of)
        else:
            graph.output(tuple(copies[node] for node in crossing(index + 1)))
        return fx.GraphModule(self.holder, graph)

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

    def __call__(self, *values: Any) -> Any:
        return self._graphs[self._model.training].forward(*values)
