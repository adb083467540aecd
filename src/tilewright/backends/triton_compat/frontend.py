"""Runs Triton's frontend and passes directly, so that its own cache and driver are never involved."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars, ir, passes
from triton.compiler import ASTSource, CompilationError

from ...errors import CompileError, Error
from ...plan.binary import Target
from ...plan.dtypes import DataType, find_dtype
from .. import ttir
from ..source import Constant, Descriptor, KernelSource, Scalar, rebuild
from ..writes import written_arguments
from .hooks import targeting, triton_target


def _has_tf32_flag() -> bool:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return "round_f32_to_tf32" in TensorDescriptor.__dataclass_fields__


DESCRIPTOR_FLAGS = 1 + _has_tf32_flag()


@functools.cache
def _library_size() -> int:
    """Tells apart builds from source that share a version number."""
    return os.path.getsize(triton._C.libtriton.__file__)


def settings() -> str:
    """Triton's version, and its settings that shape code for every target."""
    knobs = triton.knobs
    variables = sorted(get_cache_invalidating_env_vars().items())
    values = knobs.runtime.debug, knobs.compilation.disable_line_info, knobs.language.fp32_default
    return f"triton {triton.__version__} {_library_size()} {variables} {values}"


def options_for(source: KernelSource) -> dict[str, Any]:
    if triton.knobs.compilation.instrumentation_mode or dict(source.options).get("instrumentation_mode"):
        raise CompileError(f"{source.name}: Triton's instrumentation modes are not supported")
    # Triton's own default for fusion changes between versions.
    fused = os.environ.get("TRITON_DEFAULT_FP_FUSION", "1").lower() not in ("0", "false", "off")
    options = {"enable_fp_fusion": fused} | dict(source.options)
    return options | {"debug": bool(options.get("debug") or triton.knobs.runtime.debug)}


def kernel_constant(kernel: Any, value: Any, plain: Callable[[Any], Any]) -> Any:
    """A constexpr as the kernel is to see it. `plain` makes symbolic numbers concrete."""
    value = plain(value.value if isinstance(value, tl.constexpr) else value)
    if isinstance(value, tuple):
        return rebuild(value, [kernel_constant(kernel, item, plain) for item in value])
    # Host code gets every dtype argument as ours or PyTorch's, whatever the caller passed.
    if isinstance(value, DataType) or (type(value).__module__ == "torch" and "torch" not in kernel.src):
        return tl.str_to_ty(dtype.triton, None) if (dtype := find_dtype(value)) else value
    return value


def descriptor_type(value: Any, dtype_of: Callable[[Any], DataType], plain: Callable[[Any], Any]) -> str:
    """The type of a host descriptor in a signature, or an empty string for any other value."""
    kinds = [kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("triton.")]
    if not kinds or not kinds[0].startswith("TensorDescriptor"):
        return ""
    if kinds[0] != "TensorDescriptor":
        raise CompileError(f"a {kinds[0]} is not supported; only tiled descriptors are")
    layout = f",{value.layout!r}" if hasattr(value, "layout") else ""
    return f"tensordesc<{dtype_of(value.base).triton}{list(plain(value.block_shape))}{layout}>"


def ast_source(source: KernelSource) -> Any:
    def types(node: Any) -> Any:
        if isinstance(node, tuple):
            return rebuild(node, [types(item) for item in node])
        return "constexpr" if isinstance(node, Constant) else node.type

    kind = ASTSource
    if source.kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        kind = GluonASTSource
    leaves = list(source.leaves())
    return kind(
        source.kernel,
        dict(zip(source.kernel.arg_names, types(source.arguments), strict=True)),
        {path: leaf.value for path, leaf in leaves if isinstance(leaf, Constant)},
        {path: [["tt.divisibility", 16]] for path, leaf in leaves if isinstance(leaf, Scalar) and leaf.multiple_of_16},
    )


_LIBRARIES = ("triton.language.standard", "triton.language.random", "tilewright.arrange.frontend.intrinsics")


def _explain(error: BaseException, source: KernelSource) -> str:
    """The cause in a few lines, at the innermost line of the user's that Triton names."""
    place = ""
    while True:
        if isinstance(error, CompilationError) and (found := _place(error, source)):
            place = found
        if not isinstance(error, CompilationError) or error.__cause__ is None:
            break
        error = error.__cause__
    message = getattr(error, "error_message", None) or f"{type(error).__name__}: {error}"
    return str(message).strip()[:1500] + place


def _place(error: Any, source: KernelSource) -> str:
    pending, seen = [source.kernel], set()
    while pending:
        function = pending.pop()
        if id(function) in seen or function.fn.__module__ in _LIBRARIES:
            continue
        seen.add(id(function))
        if function.src == error.src and hasattr(error.node, "lineno"):
            decorators = next(n for n, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
            line = function.starting_line_number + decorators + error.node.lineno - 1
            text = function.src.splitlines()[error.node.lineno - 1].strip()
            return f"\n  {function.fn.__code__.co_filename}:{line}: {text}"
        pending += [value for value in function.get_capture_scope().values() if isinstance(value, triton.JITFunction)]
    return ""


@contextlib.contextmanager
def compiling(source: KernelSource, target: Target) -> Iterator[None]:
    """Has `tl.target_info` answer for the target, and turns any failure into a CompileError."""
    try:
        with targeting(target):
            yield
    except Error:
        raise
    except Exception as error:
        raise CompileError(f"cannot compile {source.name} for {target}: {_explain(error, source)}") from None


def make_module(source: KernelSource, target: Target, compiler: Any, options: Any) -> Any:
    """`compiler` is a backend of Triton's, and `options` come from its `parse_options`."""
    context = ir.context()
    ir.load_dialects(context)
    compiler.load_dialects(context)
    functions = compiler.get_codegen_implementation(options)
    return ast_source(source).make_ir(triton_target(target), options, functions, compiler.get_module_map(), context)


def run_passes(module: Any, *names: str) -> None:
    """Runs passes named as "common.cse" is, and skips those that this version of Triton no longer has."""
    manager = ir.pass_manager(module.context)
    for group, _, name in (name.partition(".") for name in names):
        if add := getattr(getattr(passes, group), f"add_{name}", None):
            add(manager)
    manager.run(module, "tilewright")


def read(module: Any) -> ttir.Module:
    """Spoils the module. MLIR prints an invalid one in its generic form, which has one grammar for all operations."""
    module.set_attr("invalid", ir.builder(module.context).get_int32_attr(1))
    return ttir.parse(str(module))


def written_operands(source: KernelSource, module: Any) -> tuple[tuple[int, ...], bool]:
    """A kernel's `writes` and `indirect`. The module must be as the frontend made it. It is left unchanged."""
    operands: list[int] = []
    for _, leaf in source.leaves():
        if not isinstance(leaf, Constant):
            operands += range(leaf.operand, leaf.operand + 1 + (2 * leaf.rank if isinstance(leaf, Descriptor) else 0))
    with tempfile.NamedTemporaryFile("w", suffix=".mlir", encoding="utf-8") as file:
        file.write(module.str_nodebug())
        file.flush()
        copy = ir.parse_mlir_module(file.name, module.context)
    copy.context = module.context
    # Without inlining, a helper that is called with an input and with an output would make both count as written.
    run_passes(copy, "gluon.inliner" if source.kernel.is_gluon() else "common.inliner", "common.symbol_dce")
    written, indirect = written_arguments(read(copy))
    return tuple(operands[index] for index in sorted(written)), indirect
