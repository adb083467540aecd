"""What the backends that use one of Triton's own compilers share."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

from triton.compiler import make_backend

from ..plan.binary import Binary, KernelMetadata, Target, TensorMap
from .backend import Backend, Convention
from .source import KernelSource
from .triton_compat import frontend
from .triton_compat.hooks import triton_target

_SCRATCH_ALIGNMENT = 256  # what the runtime gives


def option_names(options: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(options)) - {"arch", "backend_name", "ir_override"}


class GpuBackend(Backend):
    # Two pointers follow a kernel's own parameters: global scratch, and the profiler's.
    convention = Convention(trailing=("scratch", "null"), descriptor_flags=frontend.DESCRIPTOR_FLAGS)

    def toolchain(self, target: Target) -> str:
        return frontend.settings()

    def tensor_maps(self, source: KernelSource, found: list[dict[str, Any]]) -> dict[int, TensorMap]:
        if found:
            raise NotImplementedError("host descriptors in this architecture's own format")
        return {}

    @abc.abstractmethod
    def details(self, target: Target, stages: dict[str, Any], metadata: dict[str, Any]) -> dict[str, int]:
        """The `least_driver` and `registers` of a compiled kernel."""

    def compile(self, source: KernelSource, target: Target) -> Binary:
        return self.compile_with_stages(source, target)[0]

    def compile_with_stages(self, source: KernelSource, target: Target) -> tuple[Binary, dict[str, Any]]:
        """The binary, and what each of Triton's stages made of the kernel."""
        with frontend.compiling(source, target):
            compiler = make_backend(triton_target(target))
            options = compiler.parse_options(frontend.options_for(source))
            module = frontend.make_module(source, target, compiler, options)
            writes, indirect = frontend.written_operands(source, module)

            stages: dict[str, Any] = {}
            compiler.add_stages(stages, options, frontend.ast_source(source).language)
            found = {"target": triton_target(target), **vars(options)}
            made = {}
            for name, stage in stages.items():
                module = made[name] = stage(module, found)
            if found.get("profile_scratch_size") or (found.get("global_scratch_align") or 1) > _SCRATCH_ALIGNMENT:
                raise NotImplementedError("profiling scratch, or scratch aligned to more than 256 bytes")

            maps = self.tensor_maps(source, found.get("tensordesc_meta") or [])
            metadata = KernelMetadata(
                symbol=found["name"],
                parameters=self.convention.parameters(source, maps),
                writes=writes,
                indirect=indirect,
                threads=found["num_warps"] * target.warp_size,  # warp specialisation adds to those asked for
                shared_bytes=found["shared"],
                scratch_bytes=found.get("global_scratch_size") or 0,
                cluster=found["num_ctas"],
                cooperative=bool(found.get("launch_cooperative_grid")),
                dependent=bool(found.get("launch_pdl")),
            )
            details: dict[str, Any] = self.details(target, made, found)
            return Binary(str(target), bytes(module), dataclasses.replace(metadata, **details)), made
