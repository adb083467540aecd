"""The host processor as a target."""

from __future__ import annotations

import functools
import hashlib
import platform
from pathlib import Path

from triton.compiler import make_backend

from ... import _native
from ...errors import CompileError
from ...plan.binary import Binary, KernelMetadata, Property, Target
from ...plan.traits import Traits
from ..backend import Backend, Convention
from ..source import KernelSource
from ..triton_compat import frontend
from ..triton_compat.hooks import triton_target
from . import toolchain
from .printer import SYMBOL, Printed, Unsupported, print_module

_VECTOR_BYTES = {"x86-64": 16, "x86-64-v2": 16, "x86-64-v3": 32, "x86-64-v4": 64}
if platform.machine() == "aarch64":
    _VECTOR_BYTES = {"armv8-a": 16}
_FRONTEND = Target("cuda", 89, 32)  # the last that has no tensor maps, and the first with both 8-bit floats
_PASSES = (
    "common.inliner",
    "ttir.rewrite_tensor_pointer",
    "ttir.rewrite_tensor_descriptor_to_pointer",
    "common.canonicalizer",
    "common.cse",
    "common.symbol_dce",
)
_DLPACK_CPU = 1
_MAX_TILE_BYTES = 2**30


@functools.cache
def _own_source() -> str:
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
        return "" if toolchain.command() else "there is no C compiler. Install gcc or clang, or set CC."

    def toolchain(self, target: Target) -> str:
        compiler = toolchain.command()
        return f"{frontend.settings()} {compiler and toolchain.version(compiler)} {_own_source()}"

    def print(self, source: KernelSource, target: Target) -> tuple[Printed, KernelMetadata]:
        code = source.kernel.fn.__code__
        where = f"cannot compile {source.name} for {target}"
        if source.kernel.is_gluon() or dict(source.options).get("launch_cooperative_grid"):
            what = "Gluon" if source.kernel.is_gluon() else "a cooperative grid, whose programs must all run at once"
            place = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
            raise CompileError(f"{where}: {place}: the CPU backend does not support {what}")
        with frontend.compiling(source, target):
            compiler = make_backend(triton_target(_FRONTEND))
            options = frontend.options_for(source)
            parsed = compiler.parse_options(options | {"sanitize_overflow": options["debug"]})
            module = frontend.make_module(source, _FRONTEND, compiler, parsed)
            writes, indirect = frontend.written_operands(source, module)
            frontend.run_passes(module, *_PASSES)
            try:
                printed = print_module(frontend.read(module), _VECTOR_BYTES[str(target.architecture)])
            except Unsupported as error:
                raise CompileError(f"{where}: {error}") from None
        if printed.tile_bytes > _MAX_TILE_BYTES:
            raise CompileError(f"{where}: its tiles take {printed.tile_bytes} bytes, and the limit is 1 GiB")
        parameters = Convention(descriptor_flags=frontend.DESCRIPTOR_FLAGS).parameters(source)
        return printed, KernelMetadata(
            SYMBOL, parameters, writes, 1, printed.tile_bytes, indirect=indirect, work=printed.work
        )

    def compile(self, source: KernelSource, target: Target) -> Binary:
        printed, metadata = self.print(source, target)
        fuse = frontend.options_for(source)["enable_fp_fusion"]
        return Binary(str(target), toolchain.build(printed.text, str(target.architecture), fuse), metadata)


BACKEND = _Cpu()
