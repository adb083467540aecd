"""A call tells autograd what it writes, and is refused where PyTorch would lose sight of it."""

import math
import runpy

import numpy as np
import pytest
from processes import run_python
from tracing import affine, counted, reloaded

import tilewright as tw

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

double = tw.function(lambda x, out=None: affine(x, 2, 0, out))


def test_a_write_advances_the_version_of_that_tensor_alone(device, tmp_path):
    x, base = torch.ones(4, device=device.name), torch.ones(8, device=device.name)
    double(x, base[:4])
    reloaded(tmp_path, double)(x, base[4:])
    assert (x._version, base._version) == (0, 2)
    with torch.inference_mode():
        assert double(x, torch.empty_like(x)).tolist() == [2] * 4


def test_requires_grad_is_seen_through_views_and_by_a_bundle(device, tmp_path):
    function = counted(lambda x, y: (y.requires_grad, y[1:].requires_grad, y.detach().requires_grad))
    plain, tracked = torch.ones(4, device=device.name), torch.ones(4, device=device.name, requires_grad=True)
    with torch.no_grad():
        assert function(tracked, plain) == (False, False, False)
        with pytest.raises(tw.NoPlanError, match=r"y.requires_grad"):
            reloaded(tmp_path, function)(plain, tracked)
        for called in (function, None):
            called = called or reloaded(tmp_path, function)
            assert [called(plain, tracked), called(plain, plain)] == [(True, True, False), (False,) * 3]
    assert len(function.traces) == 2


def test_an_attribute_of_a_tensor_is_guarded_or_refused():
    function, x = tw.function(lambda x: affine(x, x._factor if hasattr(x, "_factor") else 1, 0)), torch.ones(1)
    assert function(x).item() == 1
    for x._factor in (4, 5.0):
        assert [function(x).item(), function(torch.ones(1)).item()] == [x._factor, 1]
    x._factor = torch.ones(1)
    with pytest.raises(tw.TraceError, match="x._factor is a Tensor"):
        function(x)


def test_a_flag_of_the_backends_is_guarded():
    function = tw.function(lambda x: torch.backends.cudnn.benchmark)
    for value in (True, False, True):
        with torch.backends.cudnn.flags(benchmark=value):
            assert function(torch.ones(1)) is value


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "record",
    [torch.jit.trace, lambda f, x: make_fx(f)(x), lambda f, x: make_fx(f, pre_dispatch=True)(x)],
    ids=["jit.trace", "make_fx", "pre_dispatch"],
)
def test_a_tracer_that_would_leave_the_call_out_is_refused(record, device):
    double(x := torch.ones(4, device=device.name))
    with pytest.raises(tw.ArgumentError, match="tilewright.torch.register"):
        record(lambda x: double(x) + 1, x)
    with FlopCounterMode(display=False):  # a mode that records no graph
        assert double(x).tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_refused(device):
    x = torch.ones(4, device=device.name)
    with forward_ad.dual_level():
        assert double(x).tolist() == [2] * 4
        with pytest.raises(tw.ArgumentError, match="forward-mode tangent"):
            double(forward_ad.make_dual(x, x))
    with pytest.raises(tw.ArgumentError):
        torch.func.jvp(double, (x,), (x,))


@pytest.mark.parametrize("size", [0, 28])
def test_a_view_of_a_storage_that_has_shrunk_is_refused(size, device):
    x = torch.ones(8, device=device.name)[4:]
    x.untyped_storage().resize_(size)
    with pytest.raises(tw.ArgumentError, match=f"byte 32 of a storage that has been freed or shrunk to {size}"):
        double(x)


def test_the_public_path_makes_the_same_checks(tmp_path):
    source = """
        import pytest, torch, tilewright as tw
        from tracing import affine
        double = tw.function(lambda x, out: (affine(x, 2, 0, out), x.requires_grad))
        x, out = torch.ones(4, requires_grad=True), torch.ones(4)
        with torch.no_grad():
            print(double(x, out)[1], out._version)
            with pytest.raises(tw.ArgumentError, match="torch.jit.trace"):
                torch.jit.trace(lambda x: double(x, out)[0], out)
            x.untyped_storage().resize_(4)
            with pytest.raises(tw.ArgumentError, match="shrunk"):
                double(x, out)
    """
    assert run_python(tmp_path / "script.py", source, TILEWRIGHT_TORCH_SHORTCUT="off")[0].split() == ["True", "1"]


def test_the_shortcut_is_found_in_the_versions_that_it_names():
    from tilewright.arrays import torch_shortcut

    assert bool(torch_shortcut.find()) is not bool(torch_shortcut.obstacle())


def test_compiled_code_can_make_a_first_call_and_see_a_change(device):
    factors = [2]
    function = tw.function(lambda x: affine(x, factors[0], 0))
    compiled = torch.compile(lambda x: function(x + 1) + 1, backend="eager")
    for factors[0] in (2, 3):
        assert compiled(torch.ones(2, device=device.name)).tolist() == [2 * factors[0] + 1] * 2


def test_dynamo_compiles_none_of_our_code_even_in_a_process_s_first_call(device, tmp_path):
    source = """
        import sys, warnings, torch, tilewright as tw
        from tracing import affine

        warnings.filterwarnings("error", "Dynamo does not know")
        graphs, function = [], tw.function(lambda x, dtype: affine(x.to(dtype), 2, 0)[1:])
        compiled = torch.compile(lambda x: function(x, x.dtype), backend=lambda graph, _: graphs.append(graph) or graph)
        print(compiled(torch.ones(3, device=sys.argv[1])).tolist(), graphs)
    """
    assert run_python(tmp_path / "first.py", source, device.name)[0] == "[2.0, 2.0] []\n"


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_a_failed_allocation_is_an_out_of_memory_error(make):
    function = tw.function(lambda x, room: affine(affine(x, 1, 0, tw.empty(room))[:4], 1, 0))
    with pytest.raises(tw.OutOfMemoryError, match="bytes"):
        function(make(4), 2**55)


LOOKUPS = """
import tilewright as tw
NAMES, OURS = {"float32": 1}, {tw.float32: 1}
def listed(x, table): return x.dtype in table
def paired(x, table): return (x.dtype, 1) in table
def identical(x, table): return x.dtype is next(iter(table))
def dtype_of(x): return x.dtype
def mixed(x, table): return x.dtype == "float32" and x.dtype in table
def by_name(x): return NAMES[x.dtype] + OURS[x.dtype] == 2 and x.dtype.name == "float32"
def ours(x): return x.dtype is tw.float32
def both(x, table): return x.dtype in table and x.dtype in NAMES
"""


def test_a_dtype_is_found_among_those_that_the_code_holds(tmp_path):
    (tmp_path / "lookups.py").write_text(LOOKUPS)
    lookups, table, pairs = runpy.run_path(str(tmp_path / "lookups.py")), {torch.float32}, {(torch.float32, 1): 0}

    @tw.function
    def host(x):
        found = [lookups[name](x, table) for name in ("listed", "identical", "mixed")]
        found += [lookups["paired"](x, pairs), lookups["dtype_of"](x) is torch.float32]
        return [*found, lookups["listed"](x, {"float32"}), lookups["by_name"](x), lookups["ours"](x)]

    assert host(torch.ones(1)) == [True] * 8
    with pytest.raises(tw.TraceError, match="both among PyTorch's dtypes and among others"):
        tw.function(lambda x: lookups["both"](x, table))(torch.ones(1))


@pytest.mark.parametrize(
    "name, default", [("inf", -math.inf), ("flags", (True, False)), ("limits", [1.0, math.inf]), ("dtype", torch.half)]
)
def test_an_operator_keeps_a_default_that_a_schema_cannot_spell(name, default):
    function = tw.function(
        lambda x, option=default: affine(x, 2 if tree_leaves(option) == tree_leaves(default) else 3, 0)
    )
    operator = tw.torch.register(f"defaults::{name}", function, (torch.ones(1),))
    assert operator(torch.ones(1)).item() == 2


def test_an_operator_takes_a_size_that_depends_on_data(untuned):
    def compiled(name, body):
        operator = tw.torch.register(f"unbacked::{name}", tw.function(body), (torch.ones(4, 2),))
        return torch.compile(lambda x: operator(x[x[:, 0] > 1]), fullgraph=True, backend="aot_eager")

    x = torch.arange(8.0).view(4, 2)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        model = compiled("add", lambda x: tw.ops.add(x, x))
        for given in (x, x * 0, x - 4):
            torch.testing.assert_close(model(given), given[given[:, 0] > 1] * 2)
        with pytest.raises(Exception, match="not known while compiling"):
            compiled("branch", lambda x: tw.zeros(1 if x.shape[0] > 2 else 2))(x)
