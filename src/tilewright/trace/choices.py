"""The records behind `tw.choose`, and how a kernel under `triton.autotune` is read as one more choice.

An option is stored and configured by its label, which is its text. `Tracer.choose` makes the choices.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from triton import Config

from ..backends.triton_compat.kernels import Autotuned, descriptor_class
from ..call import label_of
from ..errors import ArgumentError
from ..plan.expr import Expr
from ..plan.tuning import Subject
from .numbers import is_integer, is_number, specialize
from .oracle import Preference
from .tensor import SymTensor

_Option = TypeVar("_Option")


@dataclass(frozen=True, slots=True)
class Choice:
    """One call of `tw.choose`: the labels of its options, and of the one that it returned."""

    options: tuple[str, ...]
    taken: str


@dataclass(eq=False)
class Scope:
    """One run of a function, or of a kernel under `triton.autotune`. Its choices are tuned together."""

    subject: Callable[[], Subject]  # lazy, since it hashes the source and most scopes have no choices
    sizes: tuple[Expr, ...]  # what its bucket is made from
    first_launch: int  # an index into `Tracer.requests`
    first_memory: int  # an index into `Tracer.tensors`
    parent: Scope | None
    fixed: dict[str, str] | None  # the labels that `configured` has set; None if it may be tuned
    library: bool = False  # it is an operator, or runs inside one
    preference: Preference | None = None  # set by its first choice that has several options
    choices: dict[str, Choice] = field(default_factory=dict)
    single_options: dict[str, str] = field(default_factory=dict)  # of the choices that left nothing to tune
    results: list[SymTensor] = field(default_factory=list)
    has_read: bool = False  # values were read while it ran, so no trial can run all of it
    completed: bool = False  # it returned, and did not raise
    end_launch: int = 0


def parse_configuration(text: str) -> dict[str, str]:
    """Returns the settings in the runtime's text for a configuration, such as "block=64,shape=(2,3)"."""
    settings, depth, start = [], 0, 0
    for at, character in enumerate(text + ","):
        depth += (character in "([") - (character in ")]")
        if at == len(text) or (character == "," and depth <= 0):
            settings.append(text[start:at])
            start = at + 1
    return dict(setting.split("=", 1) for setting in settings if setting)


def labels_of(options: Sequence[_Option], label: Callable[[_Option], str] = label_of) -> tuple[str, ...]:
    """Returns each option's label. One with no text, or with that of an earlier one, is labelled by its position."""
    labels: list[str] = []
    for position, option in enumerate(options):
        text = label(option)
        labels.append(text if text and text not in labels else f"#{position}")
    return tuple(labels)


def position_of(name: str, label: str, labels: tuple[str, ...]) -> int:
    """Returns the index of the option that a label or a position, such as "#1", names."""
    positions = [f"#{position}" for position in range(len(labels))]
    for known in (labels, positions):
        if label in known:
            return known.index(label)
    raise ArgumentError(f"{name}={label} is not an option. These are: {'; '.join(labels)}.")


def _settings(config: Config) -> dict[str, str]:
    return {name: label_of(specialize(value)) for name, value in config.all_kwargs().items()}


def config_label(config: Config) -> str:
    """Returns the label of a `triton.Config`, such as "BLOCK=64, num_warps=4, num_stages=3"."""
    return ", ".join(
        f"{name}={label}" for name, label in _settings(config).items() if (name, label) != ("num_ctas", "1")
    )


def matching_configs(name: str, configs: list[Config], fixed: dict[str, str]) -> tuple[list[Config], set[str]]:
    """Returns the configs that agree with `configured(BLOCK=64)`, and the names of the settings that applied."""
    used = {setting for config in configs for setting in _settings(config)} & fixed.keys()
    matching = [config for config in configs if all(_settings(config).get(key) == fixed[key] for key in used)]
    if not matching:
        wanted = ", ".join(f"{key}={fixed[key]}" for key in sorted(used))
        raise ArgumentError(f"{name} has no config with {wanted}. It has: {'; '.join(map(config_label, configs))}.")
    return matching, used


def autotune_key(tuner: Autotuned, named: dict[str, object]) -> tuple[str, list[Any]]:
    """Returns what Triton's autotuning key holds: its integers, which are bucketed, after the rest as text."""
    texts, sizes = [], []
    for name in tuner.parameter_names:
        value = named.get(name)
        tensor = getattr(value, "base", value) if descriptor_class(value) else value
        if isinstance(tensor, SymTensor):
            texts.append(f"{name}: {tensor.element}")
        elif name in tuner.keys:
            for item in value if isinstance(value, tuple) else (value,):
                if is_integer(item) and not isinstance(item, bool):
                    sizes.append(item)
                elif not is_number(item) or isinstance(item, bool):
                    texts.append(f"{name}={label_of(specialize(item))}")
    return ", ".join(texts), sizes


def pruned_configs(
    tuner: Autotuned, named: dict[str, object], kwargs: dict[str, object], estimate: bool
) -> list[Config]:
    """Returns the configs that `early_config_prune` leaves, and with `estimate` the best of them by `perf_model`.

    The performance model would specialize sizes, so only trials ask for it.
    """
    configs = list(tuner.configs)
    if tuner.early_config_prune and len(configs) > 1:
        configs = list(tuner.early_config_prune(configs, named, **kwargs) or ())
        if not configs:
            raise ArgumentError(f"early_config_prune leaves {tuner.name} no config")
    if estimate and (model := tuner.perf_model):
        top = tuner.top_k
        top = max(1, int(len(tuner.configs) * top) if isinstance(top, float) else top)
        if len(configs) > top:
            plain = {name: specialize(value) for name, value in (named | kwargs).items()}
            configs = sorted(configs, key=lambda config: model(**plain, **config.all_kwargs()))[:top]
    return configs
