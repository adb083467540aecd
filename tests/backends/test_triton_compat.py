"""Triton's internals stay in one folder, and its settings and untested versions never give wrong code in silence."""

import ast
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import triton
import triton.language as tl
from processes import run_python
from signatures import compiled, first_source

import tilewright as tw
from tilewright.backends import compiler
from tilewright.backends.registry import backend_named
from tilewright.backends.triton_compat import versions

PACKAGE = Path(tw.__file__).parent
# What Triton's reference manual and tutorials use.
PUBLIC_MODULES = ("triton.language", "triton.tools.tensor_descriptor")
PUBLIC_NAMES = {"Config", "JITFunction", "autotune", "cdiv", "constexpr_function", "heuristics", "jit", "language"}
PUBLIC_NAMES |= {"next_power_of_2"}
INTERNAL_ATTRIBUTES = {"arg_names", "base_fn", "cache_key", "configs_top_k", "hash_attrs", "pre_run_hooks", "raw_src"}
INTERNAL_ATTRIBUTES |= {"_aggregate", "_semantic", "fn", "params", "src", "str_to_ty", "user_defined_pre_hook"}
ONE = tw.Spec((1,), "float32")


def internals_in(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
            if node.attr in INTERNAL_ATTRIBUTES:
                yield node.attr
        else:
            continue
        for name in names:
            package, _, rest = name.partition(".")
            if package == "triton" and rest and rest not in PUBLIC_NAMES and not name.startswith(PUBLIC_MODULES):
                yield name


def test_only_triton_compat_uses_triton_s_internals():
    assert len(list(internals_in("from triton.runtime import jit; triton.knobs, kernel.params, triton.jit"))) == 3
    outside = [path for path in PACKAGE.rglob("*.py") if "triton_compat" not in path.parts]
    assert not [(path.name, name) for path in outside for name in internals_in(path.read_text())]


@triton.jit
def fused_kernel(x):
    value = tl.load(x)
    tl.store(x, value * value - 1)


def fused(x):
    fused_kernel[(1,)](x)


def test_a_newer_triton_gets_a_warning_and_is_named_in_errors(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.10.0+git1")
    versions.warn_if_untested.cache_clear()
    with pytest.warns(tw.TilewrightWarning, match="this is 3.10.0"):
        tw.function(fused).prepare(ONE, targets="cuda:90")
    with pytest.raises(tw.CompileError, match="tested with Triton 3.6 to 3.9"):
        tw.function(lambda x: fused_kernel[(1,)](x, num_warps=3) and None).prepare(ONE, targets="cuda:90")


def test_a_triton_that_lacks_a_name_gets_a_clear_message(tmp_path):
    source = """
        import triton.compiler.code_generator as moved
        import triton
        del moved.CodeGenerator
        triton.__version__ = "4.0.0"
        import tilewright as tw
        try:
            tw.function
        except tw.CompileError as error:
            print(error)
    """
    printed = run_python(tmp_path / "script.py", source)[0]
    assert "CodeGenerator" in printed and "this is 4.0.0" in printed


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942"])
def test_a_binary_with_a_parameter_that_we_would_not_pass_is_refused(monkeypatch, target):
    backend = backend_named(target.partition(":")[0])
    monkeypatch.setattr(backend, "convention", dataclasses.replace(backend.convention, trailing=("scratch",)))
    with pytest.raises(tw.CompileError, match="3 parameters, and we would pass 2"):
        compiled(monkeypatch, fused, ONE, target=target)


def test_an_interpreted_kernel_is_refused_by_the_variable_s_name(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    interpreted = triton.jit(fused_kernel.fn)
    for kernel in (interpreted, triton.autotune([triton.Config({})], [])(interpreted)):
        with pytest.raises(tw.Error, match="TRITON_INTERPRET"):
            tw.function(lambda x, kernel=kernel: kernel[(1,)](x))(np.ones(1, "f"))


def test_another_architecture_is_refused_by_name_even_with_a_cached_binary(monkeypatch):
    tw.function(fused).prepare(ONE, targets="cuda:90")
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    with pytest.raises(tw.CompileError, match="TRITON_OVERRIDE_ARCH is sm80"):
        tw.function(fused).prepare(ONE, targets="cuda:90")
    tw.function(fused).prepare(ONE, targets="cuda:80")
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "gfx942")
    tw.function(fused)(x := np.float32([3]))
    assert x == 8


@pytest.mark.parametrize("target", ["cuda:90", "cpu"])
def test_a_hook_for_the_stages_is_refused_by_name_even_with_a_cached_binary(monkeypatch, target):
    tw.function(fused).prepare(ONE, targets=target)
    monkeypatch.setattr(triton.knobs.runtime, "add_stages_inspection_hook", lambda *args: ("", ""))
    with pytest.raises(tw.CompileError, match="add_stages_inspection_hook"):
        tw.function(fused).prepare(ONE, targets=target)


def test_the_default_for_fusion_is_honoured_on_the_cpu_and_is_part_of_the_key(monkeypatch):
    if str(backend_named("cpu").target("").architecture) in ("x86-64", "x86-64-v2"):
        pytest.skip("this processor has no fused multiply-add")

    def result():
        tw.function(fused)(x := np.float32([1 + 2**-13]))
        return x.item()

    assert result() == 2**-12 + 2**-26
    with triton.knobs.language.scope():
        triton.knobs.language.default_fp_fusion = False
        assert result() == 2**-12
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert result() == 2**-12


@tl.core.extern
def scaled(x, _semantic=None):
    return tl.core.extern_elementwise("", "", [x], {(tl.float32,): ("scaled", tl.float32)}, True, _semantic=_semantic)


@triton.jit
def linking_kernel(x):
    tl.store(x, scaled(tl.load(x)))


def test_a_linked_library_is_part_of_the_key(tmp_path, monkeypatch):
    library = tmp_path / "scaled.ll"
    host = lambda x: linking_kernel[(1,)](x, extern_libs={"own": str(library)}) and None  # noqa: E731
    source, target = first_source(monkeypatch, host, ONE, target="cuda:90")
    with pytest.raises(tw.CompileError, match="extern_libs names .*scaled.ll"):
        compiler.submit(source, target)
    images = []
    for factor in (3.0, 5.0, 3.0):
        library.write_text(f"define float @scaled(float %x) {{\n  %y = fmul float %x, {factor}\n  ret float %y\n}}\n")
        images.append(compiler.submit(source, target).result().image)
    assert images[0] == images[2] != images[1]
