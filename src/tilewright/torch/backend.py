"""The backend of `torch.compile(model, backend="tilewright")`, which PyTorch finds by its entry point.

AOTAutograd traces the forward and backward pass together, as `graph/training.py` directs. Its partitioner splits them,
and each becomes one function.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from ..errors import ArgumentError
from ..jit.function import Function
from . import fusion
from .graph import outputs
from .graph.decompose import check_operators, decompositions
from .graph.model import SEEDS, Model, TensorType, aten
from .graph.read import device_of, read
from .graph.run import run
from .graph.training import intercepted
from .lowering.draws import next_seed


def _take_seeds_as_input(model: Model) -> int:
    """Gives the model a first input with all its seeds, and returns how many those are.

    Each call draws them from PyTorch's generator, so `manual_seed` and a checkpoint around the model repeat them.
    """
    with model.graph.inserting_before(next(iter(model.graph.nodes))):
        seeds = model.graph.placeholder("seeds")
    nodes = model.graph.find_nodes(op="call_function", target=next_seed)
    for at, node in enumerate(nodes):
        (user,) = node.users
        is_seed = user.target is aten.randint.default and user.args == (SEEDS, []) and not user.kwargs.get("dtype")
        seed = model.add(node, aten.select.int, seeds, 0, at, type=TensorType((), torch.int64))
        model.replace(user if is_seed else node, seed)
    return len(nodes)


def _run(
    model: Model, weights: Mapping[str, Any], _: object, views: Sequence[bool], public: int, seeds: Any, inputs: Any
) -> list[Any]:
    """`seeds` also gives the device, since the inputs may all be numbers."""
    return outputs.separated(run(model, weights, [seeds, *inputs]), views, public)


def _compile(module: GraphModule, examples: Sequence[object], fuse: bool, name: str) -> Callable[..., Any]:
    """Parameters are inputs of the graph, so fusion computes nothing from them, and they may change between calls."""
    # After its decompositions, PyTorch adds these for a float that varies between calls.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        node.target, node.kwargs, node.args = aten._to_copy.default, {"dtype": node.args[1]}, node.args[:1]
    check_operators(module)
    device, public = device_of(module.graph.nodes), module.meta.get("public", len(module.graph.output_node().args[0]))
    elsewhere = [at for at, x in enumerate(examples) if isinstance(x, torch.Tensor) and x.device != device]
    with unset_fake_temporarily():
        model, no_seeds = read(module, device, {}, ()), torch.empty(0, device=device)
        count = _take_seeds_as_input(model)
        # Two gradients that shared memory could both become a parameter's `grad`.
        views = outputs.arrange(model, module, public) if name == "forward" else [False] * public
        if fuse:
            fusion.fuse(model, ())
    function = Function(functools.partial(_run, model, model.weights, model.implementations, views, public), name)

    def call(inputs: list[Any]) -> Any:
        for at in elsewhere:  # as PyTorch's own operators take 0-D tensors on the host
            inputs[at] = inputs[at].to(device)
        return function(torch.randint(SEEDS, (count,), device=device) if count else no_seeds, inputs)

    vars(call)["_boxed_call"] = True
    return call


def _partition(joint: GraphModule, inputs: object, *, num_fwd_outputs: int, **options: Any) -> Sequence[GraphModule]:
    """Splits a graph into its two passes. A checkpoint keeps what was drawn, which for dropout is only a seed."""
    for node in joint.graph.nodes:
        call = node.args[0] if node.target is operator.getitem else node
        if torch.Tag.nondeterministic_seeded in getattr(call.target, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    with torch._functorch.config.patch(recompute_views=True):  # a view is free in a plan, but not as a result
        passes = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    passes[0].meta = {**passes[0].meta, "public": num_fwd_outputs}
    return passes  # type: ignore[no-any-return]


def backend(module: GraphModule, examples: Sequence[object], options: Mapping[str, object] | None = None) -> Any:
    """Compiles one of Dynamo's graphs, and its backward pass if it has one. `options={"fuse": False}` stops fusion."""
    if unknown := sorted((options or {}).keys() - {"fuse"}):
        raise ArgumentError(f'the "tilewright" backend has no option {unknown[0]!r}. It has "fuse".')
    compiler = functools.partial(_compile, fuse=bool((options or {}).get("fuse", True)))
    compile_passes = aot_autograd(
        fw_compiler=functools.partial(compiler, name="forward"),
        bw_compiler=functools.partial(compiler, name="backward"),
        partition_fn=_partition,
        decompositions=decompositions(composites=False),
    )
    with intercepted():
        return compile_passes(module, examples)
