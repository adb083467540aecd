"""Helpers, closures and statements have Python's meaning in an application."""

import linecache
import math
import os

import numpy as np
import pytest
import triton
import triton.language as tl
from arrangements import X, copy, mapped, matmul, matmul_arrangement, run, tiled, zeros

import tilewright as tw
import tilewright.language as ntl
from tilewright import Symbol, Tensor

SCALE = 3


pytestmark = pytest.mark.usefixtures("untuned")


def scaled(x, factor=2, *, shift=0):
    value = x * factor
    return value + shift


def squared(x):
    value = x * x
    return value


def rebinds(x):
    x = x + 100
    return x


def fills(x, into):
    into = x * 7


def clipped(x, limit):
    if ntl.max(x) > limit:
        return x * 0, x
    return x, x * 2


@triton.jit
def jitted(x):
    return x + 1, tl.sum(x, 0)


def with_keywords(x, out):
    value = x - 1
    out = scaled(x) + scaled(value, shift=squared(x), factor=3) + value


def with_rebinding(x, out):
    local = x * 2
    out = rebinds(local) + local + rebinds(x) + x


def with_an_output(x, out):
    local = ntl.zeros(out.shape, ntl.float32)
    for _ in range(2):
        fills(local + x, local)
    fills(local, into=out)


def with_unpacking(x, out):
    a, b = x, x * 2
    for _ in range(3):
        a, b = b, a + b
    first, out = clipped(a, 30)
    out += first


def with_closures(x, out):
    def shifted(value, by=SCALE):
        return value + by + offset

    offset = math.sqrt(16)
    plus_one, _ = jitted(x)
    out = shifted(plus_one) + (lambda a, b: b)(x, x**2)


def with_control_flow(x, out):
    count, best = 0, x
    while count < ntl.min(x, where=x.mask):
        count += 4
    if count > 4:
        best = -x
    for part in (x, count):
        best += part
    out = best.to(ntl.float64)[None, :].reshape(out.shape)


def with_an_unrolled_loop(x, out):
    kept = ()
    for factor in (1, 2):
        value = x * factor
        kept = (*kept, value)
    out = kept[0] + kept[1]


FIRST = np.repeat([1, 9, 17], 8)[:19]


@pytest.mark.parametrize(
    ("application", "expected"),
    [
        (with_keywords, 2 * X + 3 * (X - 1) + X * X + X - 1),
        (with_rebinding, 6 * X + 200),
        (with_an_output, 7 * 56 * X),
        (with_unpacking, 5 * X),
        (with_an_unrolled_loop, 3 * X),
        (with_closures, X + 8 + X**2),
        (with_control_flow, np.where(FIRST > 1, FIRST + 3, 2 * X + 4)),
    ],
)
def test_helpers_and_statements_have_pythons_meaning(device, application, expected):
    np.testing.assert_array_equal(mapped(device, application), expected)


def test_a_branch_in_a_helper_can_return_early(device):
    def application(x, out):
        first, second = clipped(x, 10)
        out = first + second

    np.testing.assert_array_equal(mapped(device, application), np.where(FIRST == 1, 3 * X, X))


def test_closures_give_distinct_kernels_and_the_same_kernel_is_made_once(device):
    def make(factor):
        block = tw.block_size()

        def application(x, out):
            out = x * factor + ntl.zeros((block,), ntl.float32)

        return tw.make(lambda x, out: (x.tile((block,)), out.tile((block,))), application, (Tensor(1), Tensor(1)))

    assert make(2) is make(2) is not make(5)
    np.testing.assert_array_equal(run(device, make(5), X, zeros(19)), X * 5)
    assert len({tw.make(matmul_arrangement, matmul, [Tensor(2) for _ in "abc"]) for _ in range(3)}) == 1


def test_a_kernel_that_reads_the_shape_of_a_tensor_outside_it_is_made_for_each_shape():
    import torch

    def make(like):
        return tw.make(lambda x, out: tiled(x, out, size=like.shape[0]), copy, (Tensor(1), Tensor(1)))

    assert "arange(0, 4)" in make(torch.ones(4)).source and "arange(0, 2)" in make(torch.ones(2)).source


def test_kernels_differ_whenever_their_arrangements_do(device, monkeypatch):
    def arrangement(x, out, part):
        return tiled(x[part], out[part], size=int(os.environ["TILE"]))

    for part, size in ((slice(0, 2), 4), (slice(3, 7), 4), (slice(3, 7), 16)):
        monkeypatch.setenv("TILE", str(size))
        kernel, expected = tw.make(arrangement, copy, (Tensor(1), Tensor(1), part)), zeros(19)
        expected[part] = X[part]
        np.testing.assert_array_equal(run(device, kernel, X, zeros(19)), expected)
        assert f"arange(0, {size})" in kernel.source


def test_a_kernel_typed_in_a_notebook_and_named_like_a_builtin_works(device):
    text = "import tilewright.language as exp\ndef log(x, out):\n    out = exp.libdevice.log(exp.exp(x))\n"
    linecache.cache["<cell 3>"] = len(text), None, text.splitlines(keepends=True), "<cell 3>"
    exec(compile(text, "<cell 3>", "exec"), scope := {"__name__": "__main__"})
    np.testing.assert_allclose(mapped(device, scope["log"]), X, rtol=1e-5)


def test_jit_takes_annotations_and_one_tensor_may_serve_them_all(device):
    BLOCK = Symbol("BLOCK", constexpr=True)
    vector = Tensor(1).tile((BLOCK,))

    @tw.jit(num_warps=(2, 4))
    def plus(x: vector, y: vector, out: vector):
        out = x + y + BLOCK

    np.testing.assert_array_equal(run(device, plus, X, X, zeros(19), BLOCK=5), 2 * X + 5)
    with pytest.raises(tw.RefusedError, match="pass BLOCK by keyword"):
        run(device, plus, X, X, zeros(19))


def test_an_enum_of_tritons_reaches_the_kernel_as_itself(device):
    def application(x, out):
        out = ntl.maximum(x, float("nan"), propagate_nan=ntl.PropagateNan.ALL)

    assert np.isnan(run(device, tw.make(tiled, application, (Tensor(1), Tensor(1))), X, zeros(19))).all()


def test_a_combiner_may_be_annotated_or_a_lambda_and_use_its_closure(device):
    def larger(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        found = ntl.maximum(a, b)
        return found

    def scanning(step):
        def application(x, out):
            out = ntl.associative_scan(x, 0, larger) + ntl.associative_scan(x, 0, lambda a, b: a + b + step)

        return tw.make(lambda x, out: (x.tile((16,)), out.tile((16,))), application, (Tensor(1), Tensor(1)))

    x = np.float32([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3])
    for step in (1, 2):
        expected = np.maximum.accumulate(x) + x.cumsum() + step * np.arange(16)
        np.testing.assert_array_equal(run(device, scanning(step), x, zeros(16)), expected)
