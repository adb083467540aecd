"""What the tracer needs to know of a `triton.jit` function, of an autotuner around one, and of their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import triton.language as tl
from triton import Config, JITFunction
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import TensorWrapper

from ...errors import CompileError
from ...plan.dtypes import DataType, find_dtype
from ..source import rebuild


@dataclass(frozen=True, slots=True)
class KernelParameter:
    """What a kernel's signature and decorator say of one parameter."""

    name: str
    is_constexpr: bool
    is_const: bool  # a pointer to memory that the kernel only reads
    annotation_type: str  # such as "i64" or "*fp16"; empty where the argument decides
    do_not_specialize: bool
    do_not_specialize_on_alignment: bool


def parameters(kernel: JITFunction) -> list[KernelParameter]:
    return [KernelParameter(*(getattr(p, name) for name in KernelParameter.__slots__)) for p in kernel.params]


def python_function(kernel: JITFunction) -> FunctionType:
    """Returns the function that `triton.jit` was given."""
    function: FunctionType = kernel.fn
    return function


def is_gluon(kernel: JITFunction) -> bool:
    return bool(kernel.is_gluon())


def run_pre_run_hooks(kernel: JITFunction, args: Sequence[object], kwargs: dict[str, Any]) -> None:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)


def bind(kernel: JITFunction, args: Sequence[object], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a value for each parameter, and the launch's options. A bad call raises TypeError."""
    options = {"debug": kernel.debug} | kwargs
    named = {name: options.pop(name) for name in kernel.arg_names if name in kwargs}
    bound = kernel.signature.bind(*args, **named)
    bound.apply_defaults()
    return dict(bound.arguments), options


def constant(kernel: JITFunction, value: object, specialize: Callable[[Any], object]) -> object:
    """Returns a constexpr as the kernel is to see it. `specialize` makes symbolic numbers concrete."""
    value = specialize(value.value if isinstance(value, tl.constexpr) else value)
    if isinstance(value, tuple):
        return rebuild(value, [constant(kernel, item, specialize) for item in value])
    # Host code gets every dtype argument as ours or PyTorch's, whatever the caller passed.
    if isinstance(value, DataType) or (type(value).__module__ == "torch" and "torch" not in kernel.src):
        return tl.str_to_ty(dtype.triton, None) if (dtype := find_dtype(value)) else value
    return value


def is_reinterpreted(value: object) -> bool:
    """Returns whether it comes from `triton.reinterpret`, and so has a `base` and a `dtype`."""
    return isinstance(value, TensorWrapper)


def descriptor_class(value: object) -> str:
    """Returns the name of Triton's class for a host descriptor, or an empty string for any other value."""
    name = next((kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("triton.")), "")
    return name if name.startswith("TensorDescriptor") else ""


def descriptor_type(descriptor: Any, dtype: DataType, specialize: Callable[[Any], Any]) -> str:
    """Returns the type that a host descriptor has in a signature."""
    if (name := descriptor_class(descriptor)) != "TensorDescriptor":
        raise CompileError(f"a {name} is not supported; only tiled descriptors are")
    layout = f",{descriptor.layout!r}" if hasattr(descriptor, "layout") else ""  # Gluon's has one
    return f"tensordesc<{dtype.triton}{list(specialize(descriptor.block_shape))}{layout}>"


def descriptor_flags(descriptor: Any) -> tuple[bool, bool]:
    """Returns whether a host descriptor pads with NaN, and whether it rounds to TF32."""
    return descriptor.padding == "nan", bool(getattr(descriptor, "round_f32_to_tf32", False))


@dataclass(frozen=True, slots=True)
class Autotuned:
    """What `triton.autotune` was given."""

    name: str
    parameter_names: list[str]
    keys: list[str]
    configs: list[Config]
    early_config_prune: Callable[..., Sequence[Config] | None] | None
    perf_model: Callable[..., float] | None
    top_k: int | float  # how many configs, or what share of them, the model is to leave
    pre_hook: Callable[..., object] | None  # only the user's own: those for `restore_value` and the like need none
    post_hook: Callable[..., object] | None
    run: Callable[..., object]  # launches the kernel inside, with a config's keywords

    @staticmethod
    def of(tuner: Autotuner) -> Autotuned:
        return Autotuned(
            name=tuner.base_fn.__name__,
            parameter_names=tuner.arg_names,
            keys=tuner.keys,
            configs=tuner.configs,
            early_config_prune=tuner.early_config_prune,
            perf_model=tuner.perf_model,
            top_k=tuner.configs_top_k,
            pre_hook=tuner.pre_hook if tuner.user_defined_pre_hook else None,
            post_hook=tuner.post_hook if tuner.user_defined_post_hook else None,
            run=tuner.fn.run,
        )
