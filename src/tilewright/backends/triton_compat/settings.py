"""Triton's launch options and `triton.knobs`. Each setting that shapes code is part of the cache key, or is refused."""

from __future__ import annotations

import dataclasses
import functools
import os

import triton
from triton import knobs
from triton._C import libtriton

from ...errors import CompileError
from ...plan.binary import Target
from ...store.files import digest_of
from ..source import KernelSource

Options = dict[str, object]
# Our own launch option. As with `num_ctas`, the grid counts clusters, but Triton compiles for one block, and the
# kernel's inline PTX reaches the others.
CLUSTER_OPTION = "cluster_blocks"


@functools.cache
def _library_size() -> int:
    """Returns the size of Triton's native library, which tells apart builds that share a version number."""
    return os.path.getsize(libtriton.__file__)


def _unsupported() -> list[str]:
    """Returns the names of the settings in force that make a kernel's code depend on what no key can cover."""
    in_force = {
        "Triton's instrumentation modes": knobs.compilation.instrumentation_mode,
        "TRITON_KERNEL_OVERRIDE": knobs.compilation.override,
        "triton.knobs.runtime.add_stages_inspection_hook": knobs.runtime.add_stages_inspection_hook,
    }
    return [name for name, value in in_force.items() if value]


def _may_fuse() -> bool:
    return not getattr(knobs.language, "force_disable_fp_fusion", False)  # new in 3.9


def fingerprint() -> str:
    """Returns Triton's version, and its settings that shape code for every target."""
    variables = sorted(libtriton.get_cache_invalidating_env_vars().items())
    values = knobs.runtime.debug, knobs.compilation.disable_line_info, knobs.language.fp32_default
    fusion = knobs.language.default_fp_fusion, _may_fuse()
    # Refused settings are in it so that a cached binary does not hide the refusal.
    refused = _unsupported(), knobs.runtime.override_arch
    return f"triton {triton.__version__} {_library_size()} {variables} {values} {fusion} {refused}"


def options_for(source: KernelSource) -> Options:
    """Returns a launch's options, with those that Triton would take from its settings filled in."""
    given = dict(source.options)
    if refused := _unsupported() + ["Triton's instrumentation modes"] * bool(given.get("instrumentation_mode")):
        raise CompileError(f"cannot compile {source.name}: Tilewright does not support {refused[0]}")
    return given | {
        "enable_fp_fusion": bool(given.get("enable_fp_fusion", knobs.language.default_fp_fusion)) and _may_fuse(),
        "debug": bool(given.get("debug") or knobs.runtime.debug),
    }


def debug_options(source: KernelSource, target: Target) -> Options:
    """Leaves line tables out of a generated kernel's cubin. They are most of its bytes, and name no file on disk."""
    if target.backend != "cuda" or not hasattr(source.kernel.fn, "source_file"):
        return {}
    return {"ptx_options": f"{knobs.nvidia.ptxas_options or ''} -suppress-debug-info".strip()}


def check_architecture(target: Target) -> None:
    """Refuses TRITON_OVERRIDE_ARCH where it would put one architecture's code under another's name."""
    if (wanted := knobs.runtime.override_arch) and wanted.removeprefix("sm") != str(target.architecture):
        raise CompileError(
            f"TRITON_OVERRIDE_ARCH is {wanted}, but this code is for {target}. Unset it, and name another "
            "architecture in prepare(targets=...)."
        )


def linked_libraries(source: KernelSource) -> list[str]:
    """Returns a digest of each file in a launch's `extern_libs`."""
    try:
        return [digest_of(path) for path in dict(dict(source.options).get("extern_libs") or ()).values()]
    except OSError as error:
        raise CompileError(f"{source.name}: extern_libs names {error.filename}: {error.strerror}") from None


def option_names(options: type) -> frozenset[str]:
    """Returns the launch keywords in the options class of one of Triton's backends."""
    return frozenset(field.name for field in dataclasses.fields(options)) - {"arch", "backend_name", "ir_override"}


# A vendor's Triton may lack either of these two backends, so they are imported only when they are asked for.


def nvidia_options() -> frozenset[str]:
    from triton.backends.nvidia.compiler import CUDAOptions

    return option_names(CUDAOptions) | {CLUSTER_OPTION}


def ptxas_version(target: Target) -> str:
    from triton.backends.nvidia.compiler import get_ptxas

    return str(get_ptxas(target.architecture).version)


def nvdisasm() -> str:
    """Returns the path of NVIDIA's disassembler."""
    return str(knobs.nvidia.nvdisasm.path)


def nvidia_fingerprint(target: Target) -> str:
    nvidia = knobs.nvidia
    libdevice = nvidia.libdevice_path and os.path.isfile(nvidia.libdevice_path) and digest_of(nvidia.libdevice_path)
    return f"ptxas {ptxas_version(target)} {nvidia.ptxas_options} {nvidia.disable_ptxas_opt} {libdevice}"


def amd_options() -> frozenset[str]:
    from triton.backends.amd.compiler import HIPOptions

    return option_names(HIPOptions)


def amd_fingerprint() -> str:
    return str(sorted((name, value) for name, value in knobs.amd.knobs.items() if "path" not in name))
