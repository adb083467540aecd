"""NVIDIA GPUs, through Triton's own compiler."""

from __future__ import annotations

import struct
from dataclasses import replace
from typing import Any

import triton
from triton.backends.nvidia.compiler import CUDAOptions, get_ptxas

from ..plan.binary import Target, TensorMap
from ..plan.traits import Traits
from .gpu import GpuBackend, option_names
from .miscompiles import overwrites_an_operand
from .source import Descriptor, KernelSource

_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}  # where CUtensorMapDataType differs from the device's numbering
_TF32 = 11
_REGISTER_COUNT = b"\x04\x2f\x08\x00"  # starts that attribute in a cubin's .nv.info section

# Shared memory is from the CUDA programming guide's table of compute capabilities.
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
_TRAITS = {
    75: _TURING,
    80: _AMPERE,
    86: replace(_AMPERE, shared_memory=99 * 1024, multiprocessors=84),
    87: replace(_AMPERE, multiprocessors=16),
    89: _ADA,
    90: replace(_WITH_TMA, shared_memory=227 * 1024, multiprocessors=132, wgmma=True),
    100: replace(_WITH_TMA, shared_memory=227 * 1024, multiprocessors=148, tensor_memory_columns=512),
    120: replace(_WITH_TMA, multiprocessors=170),
    121: replace(_WITH_TMA, multiprocessors=48),
}
# Other architectures that Triton may compile for, each with the one above that it is like.
_ALIKE = {88: 86, **dict.fromkeys(range(101, 120), 100), **dict.fromkeys(range(122, 130), 120)}


def _section(cubin: bytes, wanted: bytes) -> bytes:
    (table,), (entry_size, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<3H", cubin, 58)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + index * entry_size) for index in range(count)]
    matches = (header for header in headers if cubin.startswith(wanted + b"\0", headers[names][1] + header[0]))
    return next((cubin[offset : offset + size] for _, offset, size in matches), b"")


class _Cuda(GpuBackend):
    name = "cuda"
    architectures = tuple(map(str, _TRAITS))
    options = option_names(CUDAOptions)

    def target(self, architecture: str) -> Target:
        if not architecture.isdigit() or (number := int(architecture)) not in _TRAITS.keys() | _ALIKE:
            raise ValueError(architecture)
        return Target(self.name, number, 32, _TRAITS[_ALIKE.get(number, number)])

    def toolchain(self, target: Target) -> str:
        knobs = triton.knobs
        settings = knobs.nvidia.ptxas_options, knobs.nvidia.disable_ptxas_opt, knobs.runtime.override_arch
        return (
            f"{super().toolchain(target)} ptxas {self._ptxas_version(target)} {settings} {knobs.nvidia.libdevice_path}"
        )

    @staticmethod
    def _ptxas_version(target: Target) -> str:
        return str(get_ptxas(target.architecture).version)

    def tensor_maps(self, source: KernelSource, found: list[dict[str, Any]]) -> dict[int, TensorMap]:
        descriptors = [leaf for _, leaf in source.leaves() if isinstance(leaf, Descriptor)] if found else []
        maps = {}
        for descriptor, entry in zip(descriptors, found, strict=True):
            if entry["fp4_padded"]:
                raise NotImplementedError(f"{descriptor.name} is a padded fp4 descriptor")
            element = (
                _TF32 if descriptor.round_to_tf32 else _HOST_ELEMENT_TYPES.get(entry["elem_type"], entry["elem_type"])
            )
            # The box may be narrower than the declared block, and lacks the dimensions that a load drops.
            box = (*reversed(entry["block_size"]), *[1] * (descriptor.rank - len(entry["block_size"])))
            maps[descriptor.operand] = TensorMap(
                box, element, entry["elem_size"], entry["swizzle"], descriptor.fill_nan
            )
        return maps

    def details(self, target: Target, stages: dict[str, Any], metadata: dict[str, Any]) -> dict[str, int]:
        if (metadata.get("tmem_size") or 0) > (columns := target.traits.tensor_memory_columns):
            raise ValueError(f"it needs {metadata['tmem_size']} columns of tensor memory, and there are {columns}")
        major = int(self._ptxas_version(target).split(".")[0])
        if major < 13 and overwrites_an_operand(stages["ptx"], stages["cubin"]):
            raise ValueError(
                f"ptxas {self._ptxas_version(target)} would overwrite an operand of tl.dot that a loop still needs. "
                "Use other tile sizes, pass that operand as it was loaded, or use a Triton that has ptxas 13."
            )
        info = _section(stages["cubin"], b".nv.info")
        start = info.find(_REGISTER_COUNT)
        return {
            # Any driver of the assembler's major version runs its code.
            "least_driver": 1000 * max(12, major),
            "registers": struct.unpack_from("<I", info, start + 8)[0] if start >= 0 else 0,
        }


BACKEND = _Cuda()
