"""Copies one of PyTorch's graphs into a `Model`.

A size becomes its expression, so that it keeps no tensor alive. The operators here lay out their results as suits
them, so a node that depends on PyTorch's strides gets its inputs through `with_strides`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ...errors import TraceError
from ...trace.torch_mode import implementation_of
from ..lowering.draws import next_seed
from .decompose import place_of
from .model import SEEDS, Model, TensorType, arguments, aten, name_of, type_of
from .operators import with_strides
from .run import Subgraph
from .sizes import extent_of, is_computable, linear_form

_CHECKS = ("_assert_scalar", "_assert_async", "sym_constrain_range", "sym_constrain_range_for_size")
_WRITERS = ("auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional")
_DRAWS = "rand rand_like randn randn_like randint randint_like randperm uniform normal normal_functional".split()
_DRAWS += ["multinomial", "bernoulli"]
_DROPOUTS = ("dropout", "native_dropout")
_FRESH = ("empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros")


def described(node: Node) -> dict[str, Any]:
    """Returns the `meta` that a `Model` keeps for one of PyTorch's nodes."""
    value, modules = node.meta.get("val"), node.meta.get("nn_module_stack") or {}
    meta = {"source": node.name, "place": place_of(node), "checks": name_of(node) in _CHECKS}
    meta["label"] = next(reversed(modules.values()), ("",))[0].removeprefix("L['self'].")
    if isinstance(value, torch.Tensor):
        meta["type"] = TensorType(tuple(map(extent_of, value.shape)), value.dtype)
    elif isinstance(value, torch.SymInt):
        meta["extent"] = extent_of(value)
    return meta


def device_of(nodes: Iterable[Node]) -> torch.device:
    """Returns the device of the first of these tensors that is not on the CPU, or else the CPU."""
    values = [node.meta.get("val") for node in nodes]
    devices = [value.device for value in values if isinstance(value, torch.Tensor)]
    return max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))


def _has_no_gaps(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements fill its memory, once each. It compares expressions, and so adds no guard."""
    sizes, strides = ([sympy.sympify(extent_of(n)) for n in numbers] for numbers in (tensor.shape, tensor.stride()))
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return bool(sympy.expand(last + 1 - sympy.prod(sizes)) == 0)


def _draws(node: Node) -> bool:
    """Whether a node needs a seed. Attention refuses dropout, and dropout draws only in training."""
    if not name_of(node) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    return name_of(node) in _DRAWS or (name_of(node) in _DROPOUTS and arguments(node)["train"] is not False)


def _written(node: Node) -> list[Node]:
    """Returns the inputs that a functional form of the user's code stands for writing to."""
    if "tensors_to_clone" in node.kwargs:
        return [node.kwargs["kwargs"][name] for name in node.kwargs["tensors_to_clone"]]
    if "_all_bases" in node.kwargs:
        return list(node.kwargs["_all_bases"])
    found: list[Node] = []
    for parameter in node.args[0]._schema.arguments:
        if parameter.alias_info and parameter.alias_info.is_write:
            map_arg(node.kwargs.get(parameter.name), found.append)
    return found


class _Reader:
    def __init__(self, module: GraphModule, model: Model) -> None:
        self._module, self._model = module, model
        self.copies: dict[Node, Any] = {}

    def _strided(self, node: Node, copy: bool = False) -> Any:
        """Returns the copy of a node, with the strides that it has in PyTorch."""
        model, ours, value = self._model, self.copies[node], node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return ours
        strides = tuple(map(extent_of, value.stride()))
        made = model.graph.call_function(with_strides, (ours, strides, copy))
        made.meta = {"type": type_of(ours), "label": ours.meta.get("label", "")}
        return made

    def _seed(self, node: Node) -> Node:
        """Returns a new seed for a node. The counter starts at a number from PyTorch's generator."""
        model = self._model
        counter = model.weight("the seed", torch.randint(SEEDS, (), device="cpu").to(model.device), is_frozen=False)
        return model.add(node, next_seed, counter, type=type_of(counter))

    def _output(self, node: Node) -> Any:
        is_dense = self._model.has_known_shape(self.copies[node]) and _has_no_gaps(node.meta["val"])
        return self._strided(node) if is_dense else self.copies[node]

    def _inputs(self, node: Node) -> dict[Node, Any]:
        target, given = node.target, node.all_input_nodes
        if node.op == "output":
            return {source: self._output(source) for source in given}
        if getattr(target, "__name__", "") in _WRITERS:
            operator = node.args[0] if node.args else None
            self._model.implementations += [implementation_of(operator)] if operator else []
            copied = [x for x in _written(node) if not (name_of(x) in _FRESH and len(x.users) == 1)]
            inputs = {source: self._strided(source, source in copied) for source in given}
            for source in _written(node):
                inputs[source].meta["written"] = self.copies[source].meta["written"] = True
            return inputs
        if isinstance(target, torch._ops.OpOverload) and target.namespace not in ("aten", "tilewright_layer"):
            self._model.implementations.append(implementation_of(target))
            return {source: self._strided(source) for source in given}
        if name_of(node) in ("as_strided", "as_strided_copy", "as_strided_scatter", "sym_stride"):
            viewed = node.args[0].meta["val"]
            if name_of(node) != "sym_stride" and not (_has_no_gaps(viewed) and extent_of(viewed.storage_offset()) == 0):
                raise TraceError(f"{place_of(node)}: as_strided cannot take a part of a tensor. Clone it first.")
            return self.copies | {node.args[0]: self._strided(node.args[0], copy=name_of(node) != "sym_stride")}
        return self.copies

    def add(self, node: Node) -> None:
        model, meta = self._model, described(node)
        if node.op == "get_attr":
            found = attrgetter(node.target)(self._module)
            if isinstance(found, GraphModule):
                inner = read(found, model.device, {}, (), model)
                self.copies[node] = model.graph.call_function(Subgraph, (inner,))
            else:
                self.copies[node] = model.weight(node.target, found.detach().to(model.device))
        elif node.op == "call_function" and is_computable(meta.get("extent"), model.symbols):
            self.copies[node] = meta["extent"]
        elif node.target is not aten._assert_tensor_metadata.default:  # the inputs' types are checked instead
            inputs = self._inputs(node)
            self.copies[node] = made = model.graph.node_copy(node, inputs.__getitem__)
            made.meta = meta
            if name_of(node) == "scaled_dot_product_attention" and model.has_known_shape(made):
                # PyTorch broadcasts the queries too, as when learned ones serve a whole batch.
                shape = (*type_of(made).shape[:-1], type_of(made.args[0]).shape[-1])
                made.update_arg(0, model.expanded(made, made.args[0], shape))
            if _draws(node):
                made.update_kwarg("seed", self._seed(made))
            if node.op == "placeholder":
                extents = meta["type"].shape if "type" in meta else [meta.get("extent", 0)]
                model.symbols.update(form[0] for form in map(linear_form, extents) if form)


def read(
    module: GraphModule,
    device: torch.device,
    weights: Mapping[str, tuple[str, torch.Tensor]],
    frozen: Collection[str],
    outer: Model | None = None,
) -> Model:
    """Returns the model for a graph. `weights` gives some of its placeholders a name and a tensor.

    Those whose names are in `frozen` never change. `outer` is the model that a branch of `torch.cond` belongs to.
    """
    model = Model(device, weights=outer.weights, implementations=outer.implementations) if outer else Model(device)
    reader = _Reader(module, model)
    tied: dict[object, Node] = {}
    for node in module.graph.nodes:
        if node.name in weights:
            name, tensor = weights[node.name]
            view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if view not in tied:
                # A tensor that is mapped from a checkpoint may start at any byte, and kernels need more.
                is_aligned = tensor.data_ptr() % (16 if name in frozen else tensor.itemsize) == 0
                tied[view] = model.weight(name, tensor.detach().to(device, copy=not is_aligned), name in frozen)
            reader.copies[node] = tied[view]
        else:
            reader.add(node)
    for node in reversed(list(model.graph.nodes)):
        model.prune(node)
    return model
