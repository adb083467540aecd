"""NineToothed's `build`, which puts many configurations of one kernel behind one function."""

from __future__ import annotations

import enum
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...call import label_of
from ...errors import ArgumentError, RefusedError
from ...plan.dtypes import find_dtype
from ...trace.host import choose
from ..host.kernel import AdaptedKernel, Kernel, make, name_of
from ..host.launcher import Launcher
from .c_entry import DTYPE_NUMBERS, write_entry


@dataclass(frozen=True)
class _Member:
    """The kernel of one config."""

    launcher: Launcher
    codes: tuple[object, ...]  # of what the caller passes to select it
    label: str  # of what the tuner selects it by

    def __str__(self) -> str:
        return self.label


def _code(value: object) -> object:
    """Returns what a C caller passes for a value, where that is an int."""
    if isinstance(value, enum.Enum):
        return _code(value.value)
    if dtype := None if isinstance(value, str) else find_dtype(value):
        return DTYPE_NUMBERS.get(dtype.name, dtype.name)
    return 0 if value is None else int(value) if type(value) is bool else value


def _dispatcher(
    name: str, members: Sequence[_Member], selectors: Sequence[str], premake: Callable[..., object]
) -> Kernel:
    """Returns a kernel that picks among `members` by the values of `selectors`, and tunes among those left."""
    launchers = [member.launcher for member in members]
    arguments = [argument.name for argument in launchers[0].arguments]
    if any(len(launcher.arguments) != len(arguments) for launcher in launchers):
        raise ArgumentError(f"{name}: every config must have the same number of tensors")
    extras = [f"{selector}_" if selector in arguments else selector for selector in selectors]
    keywords = dict.fromkeys(symbol.name for launcher in launchers for symbol in launcher.keywords)
    declared = [inspect.Parameter(given, inspect.Parameter.POSITIONAL_OR_KEYWORD) for given in (*arguments, *extras)]
    declared += [inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None) for keyword in keywords]

    def run(given: dict[str, Any]) -> None:
        codes = tuple(_code(given[extra]) for extra in extras)
        if not (matching := [member for member in members if member.codes == codes]):
            known = "; ".join(dict.fromkeys(str(member.codes) for member in members))
            raise RefusedError(f"{name} was not built for these values of {', '.join(selectors)}. It has: {known}.")
        choose("config", matching).launcher.launch([given[argument] for argument in arguments], given)

    return AdaptedKernel(name, inspect.Signature(declared), run, launchers, premake)


def build(
    premake: Callable[..., tuple[Callable[..., object], Callable[..., object], Sequence[object]]],
    configs: Iterable[tuple[Sequence[object], Mapping[str, object], Mapping[str, Any]]],
    *,
    meta_parameters: Iterable[str] | None = None,
    caller: str | None = None,
    kernel_name: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    lazy: bool = False,
) -> Any:
    """One kernel for all configs. Each is `(args, kwargs, make_options)`.

    `premake(*args, **kwargs)` returns `(arrangement, application, tensors)`. Its parameters that are named in
    `meta_parameters` are tuned. A caller passes the tensors, and then all of its other parameters.
    """
    signature, metas, name = inspect.signature(premake), list(meta_parameters or ()), kernel_name or name_of(premake)
    configs = list(configs)
    if unknown := [meta for meta in metas if meta not in signature.parameters]:
        raise ArgumentError(f"{name_of(premake)} has no parameter {unknown[0]!r} to tune")
    if not configs or not all(isinstance(config, Sequence) and len(config) == 3 for config in configs):
        raise ArgumentError(f"{name} needs at least one config, each of them (args, kwargs, make_options)")
    selectors = [parameter for parameter in signature.parameters if parameter not in metas]
    built: list[Kernel] = []

    def kernel() -> Kernel:
        if built:
            return built[0]
        members = []
        for args, kwargs, options in configs:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            settings = {meta: bound.arguments[meta] for meta in metas} | dict(options)
            label = ", ".join(f"{key}={label_of(value)}" for key, value in settings.items())
            arrangement, application, tensors = premake(*args, **kwargs)
            launcher = make(arrangement, application, tensors, kernel_name=name, **options)._launchers[0]
            members.append(_Member(launcher, tuple(_code(bound.arguments[key]) for key in selectors), label))
        family = _dispatcher(name, members, selectors, premake)
        if caller not in (None, "torch") or output_dir is not None:
            cases = {member.codes: member.launcher for member in reversed(members)}
            write_entry(
                family, [(launcher, codes) for codes, launcher in reversed(cases.items())], caller or "cuda", output_dir
            )
        built.append(family)
        return family

    return (lambda *args, **kwargs: kernel()(*args, **kwargs)) if lazy else kernel()
