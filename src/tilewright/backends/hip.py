"""AMD GPUs, through Triton's own compiler. The code objects are real, but none has run on hardware."""

from __future__ import annotations

import re
from typing import Any

import triton
from triton.backends.amd.compiler import HIPOptions

from ..plan.binary import Target
from ..plan.traits import Traits
from .gpu import GpuBackend, option_names

_HIP_6 = 60_000_000
_MATRIX_CORES = frozenset(("float16", "bfloat16", "int8"))
_TRAITS = {
    "gfx942": Traits(shared_memory=64 * 1024, multiprocessors=304, tensor_core_dtypes=_MATRIX_CORES),
    "gfx950": Traits(
        shared_memory=160 * 1024,
        multiprocessors=256,
        tensor_core_dtypes=_MATRIX_CORES | {"float8_e4m3fn", "float8_e5m2"},
    ),
}


class _Hip(GpuBackend):
    name = "hip"
    architectures = tuple(_TRAITS)
    options = option_names(HIPOptions)

    def target(self, architecture: str) -> Target:
        if architecture not in self.architectures:
            raise ValueError(architecture)
        return Target(self.name, architecture, 64, _TRAITS[architecture])

    def toolchain(self, target: Target) -> str:
        knobs = {name: value for name, value in triton.knobs.amd.knobs.items() if "path" not in name}
        return f"{super().toolchain(target)} {sorted(knobs.items())} {triton.knobs.runtime.override_arch}"

    def details(self, target: Target, stages: dict[str, Any], metadata: dict[str, Any]) -> dict[str, int]:
        registers = re.search(r"\.vgpr_count:\s*(\d+)", stages["amdgcn"])
        return {"least_driver": _HIP_6, "registers": int(registers[1]) if registers else 0}


BACKEND = _Hip()
