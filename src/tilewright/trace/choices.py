"""`tw.choose`, and `triton.autotune` read as a choice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..call import label_of
from ..errors import ArgumentError
from ..plan.expr import Expr
from ..plan.tuning import Subject
from .numbers import is_integer, is_number, specialize
from .oracle import Preference
from .tensor import SymTensor


@dataclass(frozen=True, slots=True)
class Choice:
    options: tuple[str, ...]  # labels
    taken: str


@dataclass(eq=False)
class Scope:
    """One run of a function, or of a kernel under `triton.autotune`. Its choices are tuned together."""

    subject: Callable[[], Subject]
    sizes: tuple[Expr, ...]
    first_launch: int
    first_memory: int
    parent: Scope | None
    fixed: dict[str, str] | None  # under `configured`
    preference: Preference | None = None  # set by its first open choice
    choices: dict[str, Choice] = field(default_factory=dict)
    results: list[SymTensor] = field(default_factory=list)
    completed: bool = False
    end_launch: int = 0


def parse_configuration(text: str) -> dict[str, str]:
    """Reads the runtime's canonical form."""
    settings, depth, start = [], 0, 0
    for at, character in enumerate(text + ","):
        depth += (character in "([") - (character in ")]")
        if at == len(text) or (character == "," and depth <= 0):
            settings.append(text[start:at])
            start = at + 1
    return dict(setting.split("=", 1) for setting in settings if setting)


def labels_of(options: Sequence[Any], label: Callable[[Any], str] = label_of) -> tuple[str, ...]:
    """An option with no text of its own, or with that of an earlier one, goes by its position."""
    labels: list[str] = []
    for position, option in enumerate(options):
        text = label(option)
        labels.append(text if text and text not in labels else f"#{position}")
    return tuple(labels)


def position_of(name: str, label: str, labels: tuple[str, ...]) -> int:
    positions = [f"#{position}" for position in range(len(labels))]
    for known in (labels, positions):
        if label in known:
            return known.index(label)
    raise ArgumentError(f"{name}={label} is not an option. These are: {'; '.join(labels)}.")


def _settings(config: Any) -> dict[str, str]:
    return {name: label_of(specialize(value)) for name, value in config.all_kwargs().items()}


def config_label(config: Any) -> str:
    return ", ".join(
        f"{name}={label}" for name, label in _settings(config).items() if (name, label) != ("num_ctas", "1")
    )


def matching_configs(name: str, configs: list[Any], fixed: dict[str, str]) -> tuple[list[Any], set[str]]:
    """Those that agree with `configured(BLOCK=64)`, and the names that had a say."""
    used = {setting for config in configs for setting in _settings(config)} & fixed.keys()
    matching = [config for config in configs if all(_settings(config).get(key) == fixed[key] for key in used)]
    if not matching:
        wanted = ", ".join(f"{key}={fixed[key]}" for key in sorted(used))
        raise ArgumentError(f"{name} has no config with {wanted}. It has: {'; '.join(map(config_label, configs))}.")
    return matching, used


def autotune_key(tuner: Any, named: dict[str, Any]) -> tuple[str, list[Any]]:
    """What Triton's key holds: as text, apart from the integers, which are bucketed."""
    texts, sizes = [], []
    for name in tuner.arg_names:
        value = named.get(name)
        tensor = getattr(value, "base", value) if type(value).__name__ == "TensorDescriptor" else value
        if isinstance(tensor, SymTensor):
            texts.append(f"{name}: {tensor.element}")
        elif name in tuner.keys:
            for item in value if isinstance(value, tuple) else (value,):
                if is_integer(item) and not isinstance(item, bool):
                    sizes.append(item)
                elif not is_number(item) or isinstance(item, bool):
                    texts.append(f"{name}={label_of(specialize(item))}")
    return ", ".join(texts), sizes


def pruned_configs(tuner: Any, named: dict[str, Any], kwargs: dict[str, Any], estimate: bool) -> list[Any]:
    """The performance model would pin sizes, so it is asked in trials alone."""
    configs = list(tuner.configs)
    if tuner.early_config_prune and len(configs) > 1:
        configs = list(tuner.early_config_prune(configs, named, **kwargs) or ())
        if not configs:
            raise ArgumentError(f"early_config_prune leaves {tuner.base_fn.__name__} no config")
    if estimate and tuner.perf_model:
        top = tuner.configs_top_k
        top = max(1, int(len(tuner.configs) * top) if isinstance(top, float) else top)
        if len(configs) > top:
            plain = {name: specialize(value) for name, value in (named | kwargs).items()}
            configs = sorted(configs, key=lambda config: tuner.perf_model(**plain, **config.all_kwargs()))[:top]
    return configs
