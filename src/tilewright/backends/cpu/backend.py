"""The compile side of the CPU. Triton's frontend makes the IR, `printer.py` C, and `toolchain.py` a shared library."""

from __future__ import annotations

import functools
import hashlib
import platform
from pathlib import Path

from ... import _native
from ...errors import CompileError
from ...plan.binary import Binary, KernelMetadata, Property, Target
from ...plan.traits import Traits
from ..backend import Backend, Convention
from ..source import KernelSource
from ..triton_compat import frontend, kernels, settings
from . import toolchain
from .printer import SYMBOL, Printed, Unsupported, print_module

_VECTOR_BYTES = {"x86-64": 16, "x86-64-v2": 16, "x86-64-v3": 32, "x86-64-v4": 64}
if platform.machine() == "aarch64":
    _VECTOR_BYTES = {"armv8-a": 16}
_DLPACK_CPU = 1
_MAX_TILE_BYTES = 2**30


@functools.cache
def _own_source() -> str:
    """Returns a digest of this folder, which is the compiler and so a part of each cache key."""
    files = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".py", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class _Cpu(Backend):
    name = "cpu"
    architectures = tuple(_VECTOR_BYTES)
    options = frozenset(("debug", "enable_fp_fusion", "launch_cooperative_grid"))
    specializes = Property.ONE | Property.FITS_32_BITS

    def target(self, architecture: str) -> Target:
        architecture = architecture or _native.Session(_DLPACK_CPU, 0, 0).target.partition(":")[2]
        if architecture not in self.architectures:
            raise ValueError(architecture)
        return Target(self.name, architecture, 1, Traits(is_cpu=True, shared_memory=_MAX_TILE_BYTES))

    def missing(self) -> str:
        return toolchain.missing()

    def toolchain(self, target: Target) -> str:
        compiler = toolchain.command()
        return f"{settings.fingerprint()} {compiler and toolchain.version(compiler)} {_own_source()}"

    def print(self, source: KernelSource, target: Target) -> tuple[Printed, KernelMetadata]:
        """Returns a kernel as C, with its metadata."""
        code = kernels.python_function(source.kernel).__code__
        where = f"cannot compile {source.name} for {target}"
        if kernels.is_gluon(source.kernel) or dict(source.options).get("launch_cooperative_grid"):
            what = (
                "Gluon"
                if kernels.is_gluon(source.kernel)
                else "a cooperative grid, whose programs must all run at once"
            )
            place = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
            raise CompileError(f"{where}: {place}: the CPU backend does not support {what}")
        with frontend.compiling(source, target):
            module, effects = frontend.portable_ir(source)
            try:
                printed = print_module(module, _VECTOR_BYTES[str(target.architecture)])
            except Unsupported as error:
                raise CompileError(f"{where}: {error}") from None
        if printed.tile_bytes > _MAX_TILE_BYTES:
            raise CompileError(f"{where}: its tiles take {printed.tile_bytes} bytes, and the limit is 1 GiB")
        parameters = Convention(descriptor_flags=frontend.DESCRIPTOR_FLAGS).parameters(source)
        return printed, KernelMetadata(
            SYMBOL, parameters, effects.writes, 1, printed.tile_bytes, indirect=effects.indirect, work=printed.work
        )

    def compile(self, source: KernelSource, target: Target) -> Binary:
        printed, metadata = self.print(source, target)
        fuse = bool(settings.options_for(source)["enable_fp_fusion"])
        return Binary(str(target), toolchain.build(printed.text, str(target.architecture), fuse), metadata)


BACKEND = _Cpu()
