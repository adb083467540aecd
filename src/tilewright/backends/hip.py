"""The compile side of AMD GPUs: their traits, and Triton's own compiler. No code object has run on hardware."""

from __future__ import annotations

import re

from ..plan.binary import Target
from ..plan.traits import Traits
from .gpu import GpuBackend
from .triton_compat import settings
from .triton_compat.pipeline import Compiled

_HIP_6 = 60_000_000
_MATRIX_CORES = frozenset(("float16", "bfloat16", "int8"))
# Shared memory (LDS) and compute units are those of the MI300X and the MI355X in ROCm's table of specifications.
_TRAITS = {
    "gfx942": Traits(
        shared_memory=64 * 1024,
        multiprocessors=304,
        usual_device="AMD Instinct MI300X",
        tensor_core_dtypes=_MATRIX_CORES | {"tf32"},
    ),
    "gfx950": Traits(
        shared_memory=160 * 1024,
        multiprocessors=256,
        usual_device="AMD Instinct MI355X",
        tensor_core_dtypes=_MATRIX_CORES | {"float8_e4m3fn", "float8_e5m2"},
    ),
}


class _Hip(GpuBackend):
    name = "hip"
    architectures = tuple(_TRAITS)
    options = settings.amd_options()

    def target(self, architecture: str) -> Target:
        if architecture not in self.architectures:
            raise ValueError(architecture)
        return Target(self.name, architecture, 64, _TRAITS[architecture])

    def toolchain(self, target: Target) -> str:
        return f"{super().toolchain(target)} {settings.amd_fingerprint()}"

    def least_driver(self, target: Target) -> int:
        return _HIP_6

    def registers(self, compiled: Compiled) -> int:
        found = re.search(r"\.vgpr_count:\s*(\d+)", compiled.stages["amdgcn"])
        return int(found[1]) if found else 0


BACKEND = _Hip()
