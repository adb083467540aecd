"""`tw.make` and `tw.jit`: `host/kernel.py` under NineToothed's signatures, whose `caller` builds ahead of time."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from ..host import kernel as host
from ..host.kernel import Kernel
from ..host.search_space import Options
from .c_entry import write_entry


def _built_for(caller: str, kernel: Kernel, output_dir: str | os.PathLike[str] | None) -> Kernel:
    if caller != "torch":
        write_entry(kernel, [(kernel._launchers[0], [])], caller, output_dir)
    return kernel


def make(
    arrangement: Callable[..., object],
    application: Callable[..., object],
    tensors: Sequence[object],
    caller: str = "torch",
    kernel_name: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    num_warps: int | Sequence[int] | None = None,
    num_stages: int | Sequence[int] | None = None,
    max_num_configs: int | None = None,
    schedule: str | Sequence[str] | None = None,
) -> Kernel:
    """Runs `application` once for each outermost element of what `arrangement` makes of `tensors`.

    `num_warps`, `num_stages` and `schedule` take a value, or a tuple of candidates with the default first.
    With `caller="cuda"` or `"cpu"`, a bundle and a C entry point are written into `output_dir` as well.
    """
    kernel = host.make(
        arrangement,
        application,
        tensors,
        kernel_name=kernel_name,
        num_warps=num_warps,
        num_stages=num_stages,
        max_num_configs=max_num_configs,
        schedule=schedule,
    )
    return _built_for(caller, kernel, output_dir)


def jit(
    func: Callable[..., object] | None = None,
    *,
    caller: str = "torch",
    kernel_name: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    num_warps: int | Sequence[int] | None = None,
    num_stages: int | Sequence[int] | None = None,
    max_num_configs: int | None = None,
    schedule: str | Sequence[str] | None = None,
) -> Any:
    """`make` as a decorator: the application's annotations are the arranged tensors."""
    options = Options.of(num_warps, num_stages, schedule, max_num_configs)

    def decorate(application: Callable[..., object]) -> Kernel:
        return _built_for(caller, host.from_annotations(application, kernel_name, options), output_dir)

    return decorate if func is None else decorate(func)
