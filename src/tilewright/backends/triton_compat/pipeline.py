"""Runs the stages of one of Triton's GPU compilers, and reads the metadata that they leave."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from triton.compiler import make_backend

from ...plan.binary import KernelMetadata, Target, TensorMap
from ..backend import Convention
from ..source import Descriptor, KernelSource
from . import frontend, settings
from .hooks import triton_target

_SCRATCH_ALIGNMENT = 256  # what the runtime gives
_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}  # where CUtensorMapDataType differs from the device's numbering
_TF32 = 11


@dataclass(frozen=True, slots=True)
class Compiled:
    """What Triton's compiler made of a kernel."""

    image: bytes
    metadata: KernelMetadata
    stages: Mapping[str, Any]  # the output of each, under names such as "ptx" and "amdgcn"
    tensor_memory_columns: int


def _tensor_maps(source: KernelSource, entries: list[dict[str, Any]]) -> dict[int, TensorMap]:
    """Returns, by their first operands, the descriptors that the kernel takes as NVIDIA's tensor maps."""
    descriptors = [leaf for _, leaf in source.leaves() if isinstance(leaf, Descriptor)] if entries else []
    maps = {}
    for descriptor, entry in zip(descriptors, entries, strict=True):
        if "swizzle" not in entry:
            raise NotImplementedError("host descriptors in this architecture's own format")
        if entry["fp4_padded"]:
            raise NotImplementedError(f"{descriptor.name} is a padded fp4 descriptor")
        element = _TF32 if descriptor.round_to_tf32 else _HOST_ELEMENT_TYPES.get(entry["elem_type"], entry["elem_type"])
        # The box may be narrower than the declared block, and lacks the dimensions that a load drops.
        box = (*reversed(entry["block_size"]), *[1] * (descriptor.rank - len(entry["block_size"])))
        maps[descriptor.operand] = TensorMap(box, element, entry["elem_size"], entry["swizzle"], descriptor.fill_nan)
    return maps


def _check_parameter_count(llvm_ir: str, metadata: KernelMetadata) -> None:
    """Refuses a kernel to which Triton has added a parameter that we do not know. It would read garbage there."""
    entry = re.search(r"^define .*(?:ptx|amdgpu)_kernel .*", llvm_ir, re.MULTILINE)
    if entry and (count := len(re.findall(r" %[^\s,)]+[,)]", entry[0]))) != len(metadata.parameters):
        raise NotImplementedError(f"its binary has {count} parameters, and we would pass {len(metadata.parameters)}")


def run(
    source: KernelSource, target: Target, convention: Convention, check: Callable[[frontend.Effects], None]
) -> Compiled:
    """Compiles a kernel, unless `check` refuses it before the first stage. Call it within `frontend.compiling`."""
    settings.check_architecture(target)
    compiler = make_backend(triton_target(target))
    options = compiler.parse_options(settings.debug_options(source, target) | settings.options_for(source))
    module = frontend.make_module(source, target, compiler, options)
    check(effects := frontend.effects_of(source, module))

    stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
    compiler.add_stages(stages, options, frontend.ast_source(source).language)
    facts = {"target": triton_target(target), **vars(options)}  # each stage adds to them
    outputs = {}
    for name, stage in stages.items():
        module = stage(module, facts)
        outputs[name] = str(module) if name == "ttgir" else module  # the next stage rewrites the module in place
    if facts.get("profile_scratch_size") or (facts.get("global_scratch_align") or 1) > _SCRATCH_ALIGNMENT:
        raise NotImplementedError("profiling scratch, or scratch aligned to more than 256 bytes")

    metadata = KernelMetadata(
        symbol=facts["name"],
        parameters=convention.parameters(source, _tensor_maps(source, facts.get("tensordesc_meta") or [])),
        writes=effects.writes,
        indirect=effects.indirect,
        threads=facts["num_warps"] * target.warp_size,  # warp specialization adds to those asked for
        shared_bytes=facts["shared"],
        scratch_bytes=facts.get("global_scratch_size") or 0,
        cluster=dict(source.options).get(settings.CLUSTER_OPTION, facts["num_ctas"]),
        cooperative=bool(facts.get("launch_cooperative_grid")),
        dependent=bool(facts.get("launch_pdl")),
    )
    _check_parameter_count(outputs.get("llir", ""), metadata)
    return Compiled(bytes(module), metadata, outputs, facts.get("tmem_size") or 0)
