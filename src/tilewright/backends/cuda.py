"""The compile side of NVIDIA GPUs: their traits, and Triton's own compiler. `runtime/drivers/cuda.cpp` launches."""

from __future__ import annotations

from dataclasses import replace

from ..plan.binary import Target
from ..plan.traits import Traits
from ..store import images
from .gpu import GpuBackend
from .miscompiles import overwrites_an_operand, repeats_part_of_a_product
from .triton_compat import settings
from .triton_compat.pipeline import Compiled

# Shared memory is a block's limit in the CUDA programming guide. Multiprocessors are those of the usual device.
_TURING = Traits(shared_memory=64 * 1024, multiprocessors=40)  # Triton does not use its tensor cores
_AMPERE = Traits(
    shared_memory=163 * 1024,
    multiprocessors=108,
    tensor_core_dtypes=frozenset(("float16", "bfloat16", "tf32", "int8")),
    async_copy=True,
)
_ADA = replace(
    _AMPERE,
    shared_memory=99 * 1024,
    multiprocessors=128,
    tensor_core_dtypes=_AMPERE.tensor_core_dtypes | {"float8_e4m3fn", "float8_e5m2"},
)
_WITH_TMA = replace(_ADA, tma=True, dependent_launch=True)
_BLACKWELL = replace(_WITH_TMA, shared_memory=227 * 1024, tensor_memory_columns=512)
_TRAITS = {
    75: replace(_TURING, usual_device="Tesla T4"),
    80: replace(_AMPERE, usual_device="NVIDIA A100"),
    86: replace(_AMPERE, shared_memory=99 * 1024, multiprocessors=84, usual_device="NVIDIA RTX A6000"),
    87: replace(_AMPERE, multiprocessors=16, usual_device="Orin"),
    89: replace(_ADA, usual_device="NVIDIA GeForce RTX 4090"),
    90: replace(_WITH_TMA, shared_memory=227 * 1024, multiprocessors=132, wgmma=True, usual_device="NVIDIA H100"),
    100: replace(_BLACKWELL, multiprocessors=148, usual_device="NVIDIA B200"),
    120: replace(_WITH_TMA, multiprocessors=170, usual_device="NVIDIA GeForce RTX 5090"),
    121: replace(_WITH_TMA, multiprocessors=48, usual_device="NVIDIA GB10"),
}
# Other architectures that Triton may compile for, each with the one above that it is like.
_ALIKE = {88: 86, **dict.fromkeys(range(101, 120), 100), **dict.fromkeys(range(122, 130), 120)}


def _ptxas_major(target: Target) -> int:
    return int(settings.ptxas_version(target).partition(".")[0])


class _Cuda(GpuBackend):
    name = "cuda"
    architectures = tuple(map(str, _TRAITS))
    options = settings.nvidia_options()

    def target(self, architecture: str) -> Target:
        if not architecture.isdigit() or (number := int(architecture)) not in _TRAITS.keys() | _ALIKE:
            raise ValueError(architecture)
        return Target(self.name, number, 32, _TRAITS[_ALIKE.get(number, number)])

    def toolchain(self, target: Target) -> str:
        return f"{super().toolchain(target)} {settings.nvidia_fingerprint(target)}"

    def least_driver(self, target: Target) -> int:
        return 1000 * max(12, _ptxas_major(target))  # any driver of the assembler's major version runs its code

    def registers(self, compiled: Compiled) -> int:
        return images.cubin_attribute(compiled.image, images.REGISTER_COUNT) or 0

    def check(self, target: Target, compiled: Compiled) -> None:
        if repeats_part_of_a_product(compiled.stages["ttgir"]):
            raise ValueError(
                "this Triton would give wrong sums for so shallow a tl.dot of values that were unpacked from narrower "
                "ones. Make its inner dimension larger, or use Triton 3.9."
            )
        if _ptxas_major(target) < 13 and overwrites_an_operand(compiled.stages["ptx"], compiled.image):
            raise ValueError(
                f"ptxas {settings.ptxas_version(target)} would overwrite an operand of tl.dot that a loop still needs. "
                "Use other tile sizes, pass that operand as it was loaded, or use a Triton that has ptxas 13."
            )


BACKEND = _Cuda()
