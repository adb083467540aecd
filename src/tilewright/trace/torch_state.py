"""The modes and settings of PyTorch that host code can ask about, for `state/` to guard."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType

Getter = Callable[[], object]

# For each function of `torch` that reports a mode, the arguments with which it may be called.
_DEVICE_TYPES = (("cuda",), ("cpu",))
_MODES: dict[str, tuple[tuple[str, ...], ...]] = {
    "is_autocast_enabled": _DEVICE_TYPES,
    "get_autocast_dtype": _DEVICE_TYPES,
    "is_grad_enabled": ((),),
    "is_inference_mode_enabled": ((),),
    "is_anomaly_enabled": ((),),
    "get_default_dtype": ((),),
    "get_float32_matmul_precision": ((),),
    "are_deterministic_algorithms_enabled": ((),),
    "get_deterministic_debug_mode": ((),),
    "get_num_threads": ((),),
}
# These older functions warn when they are called, so their successors are asked.
_SUCCESSORS = {
    "is_autocast_cpu_enabled": "is_autocast_enabled",
    "get_autocast_cpu_dtype": "get_autocast_dtype",
    "get_autocast_gpu_dtype": "get_autocast_dtype",
}
_FLAG_PREFIXES = ("allow_", "fp32_precision", "deterministic", "benchmark", "enabled")
# The methods of `nn.Module` that give its submodules.
LIST_SUBMODULES = frozenset(
    "children modules named_children named_modules get_submodule keys values items apply __call__".split()
)
LIST_TENSORS = frozenset("parameters named_parameters buffers named_buffers state_dict get_parameter".split())
USE_ALL_OF_A_MODULE = LIST_TENSORS | {"forward", "__call__"}


def forward_hooks(module: object) -> list[dict[int, object]]:
    """Returns the tables of the hooks that run when an `nn.Module` is called."""
    own, shared = vars(module), vars(sys.modules["torch.nn.modules.module"])
    names = "_forward_pre_hooks", "_forward_hooks"
    return [*(own[name] for name in names if name in own), *(shared[f"_global{name}"] for name in names)]


@functools.cache  # its keys are those of `_MODES`
def _getters(name: str) -> list[tuple[str, Getter]]:
    function = getattr(sys.modules["torch"], name)
    return [
        (f"torch.{name}({', '.join(map(repr, args))})", functools.partial(function, *args) if args else function)
        for args in _MODES[name]
    ]


def mode_getters(name: str) -> list[tuple[str, Getter]]:
    """Returns the calls, each with its text, that give what `torch.<name>` can report. Most names report nothing."""
    name = _SUCCESSORS.get(name, name)
    return [(text, getter) for text, getter in _getters(name) if _answers(getter)] if name in _MODES else []


def holds_flags(value: object) -> bool:
    """Returns whether the value is a part of `torch.backends`, such as `torch.backends.cuda.matmul`."""
    home = value.__name__ if issubclass(type(value), ModuleType) else type(value).__module__  # type: ignore[attr-defined]
    return bool(home.startswith("torch.backends"))


def flag_getters(holder: object, attributes: Collection[str]) -> Iterator[tuple[str, Getter]]:
    """Yields those of the attributes that are flags of a part of `torch.backends`, each with a call that reads it."""
    for attribute in sorted(attributes) if holds_flags(holder) else ():
        if attribute.startswith(_FLAG_PREFIXES) and _answers(getter := functools.partial(getattr, holder, attribute)):
            yield attribute, getter


def _answers(getter: Getter) -> bool:
    try:
        getter()
    except (AttributeError, RuntimeError):  # PyTorch refuses its old precision flags once the new ones are set
        return False
    return True
