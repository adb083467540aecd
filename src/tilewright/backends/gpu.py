"""The base of the backends that use one of Triton's own compilers: `cuda.py`, `hip.py`, and perhaps a vendor's."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import CompileError, OutOfResourcesError
from ..plan.binary import Binary, Target
from .backend import Backend, Convention
from .source import KernelSource
from .triton_compat import frontend, pipeline, settings

# The trait that Gluon's operations need, by the start of their names. Plain Triton picks what its target has.
_NEEDED_TRAITS = {
    "ttng.async_tma_": "tma",
    "ttng.warp_group_dot": "wgmma",
    "ttng.tmem_": "tensor_memory_columns",
    "ttng.tc_gen5_": "tensor_memory_columns",
}


def _check_operations(source: KernelSource, target: Target, effects: frontend.Effects) -> None:
    """Refuses an instruction that the target lacks. LLVM would end the process on meeting it."""
    for name in sorted(effects.operations):
        for start, trait in _NEEDED_TRAITS.items():
            if name.startswith(start) and not getattr(target.traits, trait):
                raise CompileError(f"cannot compile {source.name} for {target}, which has no {trait}: it uses {name}")


class GpuBackend(Backend):
    """A backend whose binaries come from the stages of a compiler that is registered with Triton."""

    # Two pointers follow a kernel's own parameters: global scratch, and the profiler's.
    convention = Convention(trailing=("scratch", "null"), descriptor_flags=frontend.DESCRIPTOR_FLAGS)

    def toolchain(self, target: Target) -> str:
        return settings.fingerprint()

    @abc.abstractmethod
    def least_driver(self, target: Target) -> int:
        """Returns the oldest `driver_version` that loads this compiler's binaries."""

    def registers(self, compiled: pipeline.Compiled) -> int:
        """Returns the registers that one thread of a kernel uses, or 0 if that is not known."""
        return 0

    def check(self, target: Target, compiled: pipeline.Compiled) -> None:
        """Raises for a binary that must not run."""

    def compile(self, source: KernelSource, target: Target) -> Binary:
        return self.compile_with_stages(source, target)[0]

    def compile_with_stages(self, source: KernelSource, target: Target) -> tuple[Binary, Mapping[str, Any]]:
        """Returns the binary, and what each of Triton's stages made of the kernel."""
        with frontend.compiling(source, target):
            compiled = pipeline.run(
                source, target, self.convention, functools.partial(_check_operations, source, target)
            )
            if (needed := compiled.tensor_memory_columns) > (limit := target.traits.tensor_memory_columns):
                raise OutOfResourcesError(
                    f"{source.name} needs {needed} columns of tensor memory, and {target} has {limit}. "
                    "Use smaller tiles."
                )
            self.check(target, compiled)
            least_driver, registers = self.least_driver(target), self.registers(compiled)
        metadata = replace(compiled.metadata, least_driver=least_driver, registers=registers)
        return Binary(str(target), compiled.image, metadata), compiled.stages
