"""What a kernel or its caller is told when it is wrong."""

import functools
import linecache
import math

import pytest
from arrangements import X, add, copy, matmul, matmul_arrangement, run, tiled, zeros
from tracing import marked_line, reloaded

import tilewright as tw
import tilewright.language as ntl
from tilewright import Tensor

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((zeros(8), zeros(4), zeros(8)), r"add: x and y do not match: 8 against 4 \(x: 8, y: 4, out: 8\)"),
        ((zeros(8), zeros(8, 1), zeros(8)), "y must be a 1-D tensor, but is 2-D"),
        ((zeros(8), 1.0, zeros(8)), "y must be a 1-D tensor, but is a float"),
    ],
)
def test_arguments_that_do_not_fit_are_named(arguments, message):
    kernel = tw.make(
        functools.partial(tiled, size=tw.block_size()), add, (Tensor(1), Tensor(1), Tensor(1, dtype=tw.float32))
    )
    with pytest.raises(tw.RefusedError, match=message):
        kernel(*arguments)


def test_inner_sizes_must_agree_even_unnamed_and_in_a_bundle(tmp_path):
    kernel = tw.make(matmul_arrangement, matmul, (Tensor(2),) * 3, kernel_name="product")
    with pytest.raises(tw.RefusedError, match=r"a and b do not match: 32 against 20 \(a: 64×32, b: 20×16"):
        kernel(zeros(64, 32), zeros(20, 16), zeros(64, 16))
    sizes = [tw.Dim(name, max=100) for name in "mkln"]
    kernel.prepare(*(tw.Spec((sizes[i], sizes[j]), "float32") for i, j in ((0, 1), (2, 3), (0, 3))), targets="cpu")
    with pytest.raises(tw.RefusedError, match=r"a and b do not match.*float32\[21, 16\]"):
        reloaded(tmp_path, kernel)(zeros(64, 31), zeros(21, 16), zeros(64, 16))


def test_named_and_fixed_sizes_are_checked():
    def rows(x, out):
        return x.tile((1, -1)), out.tile((1, -1))

    kernel = tw.make(rows, copy, (Tensor(shape=(2, "N")), Tensor(shape=(None, "N"))))
    with pytest.raises(tw.RefusedError, match=r"out.shape\[1\] is 6 but must be N, which is 5"):
        kernel(zeros(2, 5), zeros(2, 6))
    with pytest.raises(tw.RefusedError, match=r"x.shape\[0\] is 3 but must be 2"):
        kernel(zeros(3, 5), zeros(3, 5))


def test_a_store_that_every_program_would_make_points_to_atomics(device):
    def total(x, out):
        out = ntl.sum(x)  # here

    def accumulate(x, out):
        out.atomic_add(ntl.sum(x))

    kernel = tw.make(tiled, total, (Tensor(1), Tensor(0)))
    assert run(device, kernel, X[:8], zeros()) == 36
    with pytest.raises(tw.RefusedError, match=rf"out.atomic_add\(\)(.|\n)*{marked_line(total)}"):
        run(device, kernel, X, zeros())
    assert run(device, tw.make(tiled, accumulate, (Tensor(1), Tensor(0))), X, zeros()) == X.sum()


def misspelt(x, output):
    ouptut = x + 1  # here


def undefined(x, out):
    out = x + absent  # here  # noqa: F821


def level(x, out):
    out = x.dtype.shape  # here


def foreign(x, out):
    out = math.sqrt(x)  # here


def unsupported(x, out):
    try:  # here
        out = x
    finally:
        pass


def mismatched(x, out):
    value = x + 1
    out = value + ntl.zeros((4,), ntl.float32)  # here


def assembled(x, out):
    out = ntl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], ntl.float32, True, 1)  # here


def line_marked_in(function):
    first = function.__code__.co_firstlineno
    return next(n for n in range(first, first + 5) if "# here" in linecache.getline(__file__, n))


@pytest.mark.parametrize(
    ("application", "message"),
    [
        (misspelt, "ouptut is assigned but never read, and nothing is stored"),
        (undefined, "name 'absent' is not defined"),
        (foreign, "sqrt cannot take a value that the kernel computes"),
        (unsupported, "this try statement cannot be used"),
    ],
)
def test_a_fault_in_the_text_is_reported_when_the_kernel_is_made(application, message):
    with pytest.raises(tw.CompileError, match=rf"{message}.*\n.*test_errors.py:{line_marked_in(application)}: "):
        tw.make(tiled, application, (Tensor(1), Tensor(1)))


@pytest.mark.parametrize(
    ("application", "message"), [(mismatched, "incompatible"), (assembled, "inline assembly"), (level, "shape")]
)
def test_a_fault_that_the_compiler_finds_is_reported_at_the_users_line_in_few_lines(application, message):
    with pytest.raises(tw.CompileError, match=message) as caught:
        tw.make(tiled, application, (Tensor(1), Tensor(1)))(X, X.copy())
    assert f"test_errors.py:{line_marked_in(application)}" in str(caught.value)
    assert "generated" not in str(caught.value) and str(caught.value).count("\n") <= 2


def test_axes_that_are_taken_whole_must_agree_or_broadcast():
    kernel = tw.make(lambda *tensors: tuple(t.tile((-1,)) for t in tensors), add, [Tensor(1) for _ in range(3)])
    for length in (4, 5):
        with pytest.raises(tw.RefusedError, match=f"y and out do not match: {length} against 8"):
            kernel(X[:8], X[:length], zeros(8))
    kernel(X[:3], X[:1], out := zeros(3))
    assert out.tolist() == [2, 3, 4]
