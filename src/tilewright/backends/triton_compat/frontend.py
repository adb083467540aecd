"""Makes a kernel's IR by running Triton's frontend and passes directly, so that its cache and driver stay unused."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from triton import JITFunction
from triton._C.libtriton import ir, passes
from triton.backends.compiler import BaseBackend
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.tools.tensor_descriptor import TensorDescriptor

from ...errors import CompileError, Error
from ...plan.binary import Target
from .. import ttir
from ..source import Constant, Descriptor, KernelSource, Node, Scalar, rebuild
from ..writes import written_arguments
from . import settings, versions
from .hooks import INTERPRETED, is_interpreting, targeting, triton_target

# A descriptor that is passed as a pointer has a flag for NaN padding, and in 3.9 one for rounding to TF32.
DESCRIPTOR_FLAGS = 1 + ("round_f32_to_tf32" in TensorDescriptor.__dataclass_fields__)
# An error inside one of these is reported at the user's line that called it.
_LIBRARIES = ("triton.language.standard", "triton.language.random", "tilewright.arrange.frontend.intrinsics")
_PORTABLE = Target("cuda", 89, 32)  # the last that has no tensor maps, and the first with both 8-bit floats
_PORTABLE_PASSES = (
    "common.inliner",
    "ttir.rewrite_tensor_pointer",
    "ttir.rewrite_tensor_descriptor_to_pointer",
    "common.canonicalizer",
    "common.cse",
    "common.symbol_dce",
)


@dataclass(frozen=True, slots=True)
class Effects:
    """What a kernel's IR shows that it may do. The first two fields are those of `KernelMetadata`."""

    writes: tuple[int, ...]
    indirect: bool
    operations: frozenset[str]  # the names of all that it uses


def ast_source(source: KernelSource) -> ASTSource:
    """Returns Triton's own record of a kernel, its signature and its specializations."""

    def types(node: Node) -> object:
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
        dict(zip(source.kernel.arg_names, map(types, source.arguments), strict=True)),
        {path: leaf.value for path, leaf in leaves if isinstance(leaf, Constant)},
        {path: [["tt.divisibility", 16]] for path, leaf in leaves if isinstance(leaf, Scalar) and leaf.multiple_of_16},
    )


def _explain(error: BaseException, source: KernelSource) -> str:
    """Returns the cause in a few lines, with the innermost line of the user's that Triton names."""
    place = ""
    while True:
        if isinstance(error, CompilationError) and (found := _place(error, source)):
            place = found
        if not isinstance(error, CompilationError) or error.__cause__ is None:
            break
        error = error.__cause__
    message = getattr(error, "error_message", None) or f"{type(error).__name__}: {error}"
    return str(message).strip()[:1500] + place


def _place(error: CompilationError, source: KernelSource) -> str:
    """Returns the file, line and text of an error, which itself holds only the source of the function it is in."""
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
        pending += [value for value in function.get_capture_scope().values() if isinstance(value, JITFunction)]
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
        lines = _explain(error, source), INTERPRETED * is_interpreting(), versions.caution()
        raise CompileError(f"cannot compile {source.name} for {target}: " + "\n".join(filter(None, lines))) from None


def make_module(source: KernelSource, target: Target, compiler: BaseBackend, options: object) -> ir.module:
    """Returns a kernel's IR before any pass. `options` come from the compiler's `parse_options`."""
    context = ir.context()
    ir.load_dialects(context)
    compiler.load_dialects(context)
    functions = compiler.get_codegen_implementation(options)
    return ast_source(source).make_ir(triton_target(target), options, functions, compiler.get_module_map(), context)


def _run_passes(module: ir.module, *names: str) -> None:
    """Runs passes named as "common.cse" is, and skips those that this version of Triton no longer has."""
    manager = ir.pass_manager(module.context)
    for group, _, name in (name.partition(".") for name in names):
        if add := getattr(getattr(passes, group), f"add_{name}", None):
            add(manager)
    manager.run(module, "tilewright")


def _consume(module: ir.module) -> ttir.Module:
    """Returns a module in our own form, and leaves Triton's unusable.

    MLIR prints an invalid module in its generic form, which has one grammar for all operations.
    """
    module.set_attr("invalid", ir.builder(module.context).get_int32_attr(1))
    return ttir.parse(str(module))


def effects_of(source: KernelSource, module: ir.module) -> Effects:
    """Analyses a copy of a module that `make_module` has just made."""
    operands: list[int] = []  # for each argument of the IR's entry
    for _, leaf in source.leaves():
        if not isinstance(leaf, Constant):
            operands += range(leaf.operand, leaf.operand + 1 + (2 * leaf.rank if isinstance(leaf, Descriptor) else 0))
    with tempfile.NamedTemporaryFile("w", suffix=".mlir", encoding="utf-8") as file:
        file.write(module.str_nodebug())
        file.flush()
        copy = ir.parse_mlir_module(file.name, module.context)
    copy.context = module.context
    # Without inlining, a helper that is called with an input and with an output would make both count as written.
    _run_passes(copy, "gluon.inliner" if source.kernel.is_gluon() else "common.inliner", "common.symbol_dce")
    parsed = _consume(copy)
    written, indirect = written_arguments(parsed)
    names = frozenset(operation.name for function in parsed.functions.values() for operation in function.walk())
    return Effects(tuple(operands[index] for index in sorted(written)), indirect, names)


def portable_ir(source: KernelSource) -> tuple[ttir.Module, Effects]:
    """Returns a kernel's IR for a compiler of our own: inlined, and with plain pointers. Call it within `compiling`."""
    compiler, options = make_backend(triton_target(_PORTABLE)), settings.options_for(source)
    # The architecture is spelt out so that TRITON_OVERRIDE_ARCH, which is about GPUs, has no say.
    options |= {"arch": f"sm{_PORTABLE.architecture}", "sanitize_overflow": options["debug"]}
    module = make_module(source, _PORTABLE, compiler, compiler.parse_options(options))
    effects = effects_of(source, module)
    _run_passes(module, *_PORTABLE_PASSES)
    return _consume(module), effects
