"""What an application may say, and what it is told when it is wrong."""

import ast
import functools
import linecache
import math

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from tracing import marked_line, reloaded

import tilewright as tw
import tilewright.language as ntl
from tilewright import Symbol, Tensor

SCALE = 3


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNE", "off")


def tiled(*tensors, size=8):
    return tuple(tensor.tile((size,) * tensor.ndim) if tensor and tensor.ndim else tensor for tensor in tensors)


def run(device, kernel, *arguments, **keywords):
    placed = [device.put(value) if isinstance(value, np.ndarray) else value for value in arguments]
    kernel(*placed, **keywords)
    return device.get(placed[-1])


X = np.arange(1, 20, dtype="f")


def mapped(device, application):
    return run(device, tw.make(tiled, application, (Tensor(1), Tensor(1))), X, np.zeros_like(X))


def copy(x, out):
    out = x


def add(x, y, out):
    out = x + y


def matmul_arrangement(a, b, c, M=tw.block_size(), N=tw.block_size(), K=tw.block_size()):
    c = c.tile((M, N))
    a, b = a.tile((M, K)).tile((1, -1)).expand((-1, c.shape[1])), b.tile((K, N)).tile((-1, 1)).expand((c.shape[0], -1))
    a.dtype, b.dtype = a.dtype.squeeze(0), b.dtype.squeeze(1)
    return a, b, c


def matmul(a, b, c):
    total = ntl.zeros(c.shape, ntl.float32)
    for k in range(a.shape[0]):
        total += ntl.dot(a[k], b[k])
    c = total


def zeros(*shape):
    return np.zeros(shape, "f")


# ---- Checks


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((zeros(8), zeros(4), zeros(8)), r"add: x and y do not match: 8 against 4 \(x: 8, y: 4, out: 8\)"),
        ((zeros(8), zeros(8, 1), zeros(8)), "y must be a 1-D tensor, but is 2-D"),
        ((zeros(8), 1.0, zeros(8)), "y must be a 1-D tensor, but is a float"),
        ((zeros(8), zeros(8), zeros(8).astype("d")), "out is declared float32, but is float64"),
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
    ouptut = x + 1  # here  # noqa: F841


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
    with pytest.raises(tw.CompileError, match=rf"{message}.*\n.*test_language.py:{line_marked_in(application)}: "):
        tw.make(tiled, application, (Tensor(1), Tensor(1)))


@pytest.mark.parametrize(
    ("application", "message"), [(mismatched, "incompatible"), (assembled, "inline assembly"), (level, "shape")]
)
def test_a_fault_that_the_compiler_finds_is_reported_at_the_users_line_in_few_lines(application, message):
    with pytest.raises(tw.CompileError, match=message) as caught:
        tw.make(tiled, application, (Tensor(1), Tensor(1)))(X, X.copy())
    assert f"test_language.py:{line_marked_in(application)}" in str(caught.value)
    assert "generated" not in str(caught.value) and str(caught.value).count("\n") <= 2


# ---- Helpers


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


# ---- Parameters


def test_a_scatter_and_a_histogram_ignore_the_padding_of_a_ragged_tile(device):
    def scatter(places, x, out):
        moved = ntl.maximum(places - 1, 0)[:, None].to(ntl.int64)
        out.source[moved] = x[:, None]

    def count(places, out):
        out.source[ntl.arange(0, 32)].atomic_add(ntl.histogram(places, 32))
        out.source[places].atomic_add(1)

    def arrangement(*tensors):
        return (*tiled(*tensors[:-1]), tensors[-1])

    places = np.arange(20, 1, -1, dtype=np.int32)
    found = run(device, tw.make(arrangement, scatter, (Tensor(1),) * 3), places, X, np.full(19, -1, "f"))
    assert found.tolist() == [-1, *X[:0:-1]]  # the first index is out of range, and none is 0
    counts = run(device, tw.make(arrangement, count, (Tensor(1),) * 2), places, np.zeros(21, np.int32))
    assert counts.tolist() == [0, 0, *[2] * 19]


def test_gathers_conditions_and_masks(device):
    def application(places, table, out):
        found = table.source[places, 1]
        even = places.load(where=places.offsets(0) % 2 == 0, other=-50)
        out.store(found + even + ntl.sum(ntl.full(places.shape, 1000, ntl.int32), where=places.mask), where=places != 3)

    def arrangement(places, table, out):
        return places.tile((6,)), table, out.tile((6,))

    kernel = tw.make(arrangement, application, (Tensor(1), Tensor(2, other=7), Tensor(1)))
    places, table = np.int8([2, -1, 3, 9, 0, 1, 1]), np.int32([[0, 10], [0, 20], [0, 30], [0, 40]])
    assert run(device, kernel, places, table, np.zeros(7, np.int32)).tolist() == [6032, 5957, 0, 5957, 6010, 5970, 1021]


def test_a_parameter_can_be_read_after_it_is_written(device):
    def arrangement(x):
        rows = x.tile((1, 32)).tile((1, -1))
        rows.dtype = rows.dtype.squeeze(0)
        return rows

    def application(x):
        for i in range(1, x.shape[0]):
            x[i] += ntl.max(x[i - 1], where=x[i - 1].mask)
        x[0] = x[-1]

    x = np.arange(256, dtype="f").reshape(2, 128)
    expected = x.reshape(2, 4, 32).copy()
    for i in range(1, 4):
        expected[:, i] += expected[:, i - 1].max(1, keepdims=True)
    expected[:, 0] = expected[:, -1]
    np.testing.assert_array_equal(
        run(device, tw.make(arrangement, application, (Tensor(2),)), x), expected.reshape(2, 128)
    )


@pytest.mark.parametrize("dtype", [np.bool_, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.int64])
def test_stores_cast_and_loads_read_any_dtype(device, dtype):
    kernel, values = tw.make(tiled, copy, (Tensor(1), Tensor(1))), np.float32([0, 256, 0.5, -2, 16])
    stored = run(device, kernel, values, np.ones(5, dtype))
    np.testing.assert_array_equal(run(device, kernel, stored, zeros(5)), values.astype(dtype).astype("f"))


def test_a_scalar_is_a_number_a_constant_or_a_tensor_anywhere(device):
    def application(x, factor, negate, fixed, absent, out):
        value = x * factor + fixed
        if negate:
            value = -value
        out = value if absent is None else absent

    tensors = (
        Tensor(1),
        Tensor(0, dtype=tw.float64),
        Tensor(0, constexpr=True),
        Tensor(0, constexpr=True, value=10),
        None,
    )
    kernel = tw.make(tiled, application, (*tensors, Tensor(1)))
    x, out = device.put(X), device.put(np.zeros(19))
    for factor, negate in ((0.1, False), (device.put(np.array(0.1)), True), (np.array(0.1), np.array(1))):
        kernel(x, factor, negate, None, out)
        np.testing.assert_allclose(device.get(out), (X.astype("d") * 0.1 + 10) * (-1 if negate else 1), rtol=1e-15)


def test_each_program_of_a_jagged_tensor_keeps_to_its_own_sequence(device):
    import torch

    def arrangement(x, out):
        return x.tile((1, 4, -1)), out.tile((1, 4, -1))

    def application(x, out):
        out = x + x.source.shape[1] * 1000

    parts = [torch.arange(length * 3.0, device=device.name).reshape(length, 3) for length in (5, 0, 2, 9)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged)
    out = torch.zeros_like(x)
    tw.make(arrangement, application, (Tensor(3, jagged_dim=1),) * 2)(x, out)
    assert out.values().tolist() == torch.cat([part + 1000 * len(part) for part in parts]).tolist()


def test_offsets_are_64_bit_exactly_when_they_must_be(device):
    kernel = tw.make(tiled, copy, (Tensor(2), Tensor(2)))
    if device.name == "cpu":
        memory, view = np.zeros(2**31 + 8, np.uint8), np.lib.stride_tricks.as_strided  # its pages stay untouched
    else:
        import torch

        memory, view = torch.zeros(2**31 + 8, dtype=torch.uint8, device="cuda"), torch.as_strided
    memory[2**31 + 1], out = 9, device.put(np.ones((3, 2), np.uint8))
    kernel(view(memory, (3, 2), (2**30, 1)), out)
    assert device.get(out).tolist() == [[0, 0], [0, 0], [0, 9]]
    assert "not (offsets fit in 32 bits)" in kernel.explain(view(memory, (3, 2), (2**30, 1)), out)
    assert "  offsets fit in 32 bits" in kernel.explain(view(memory, (3, 2), (2**30 - 1, 1)), out)


# ---- A kernel is a function like any other


def test_a_kernel_nests_in_host_code_is_tuned_and_is_prepared_for_every_backend(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNE", "on")

    def arrangement(x, y, out, BLOCK=tw.block_size(64, 256)):
        return tiled(x, y, out, size=BLOCK)

    kernel = tw.make(arrangement, add, (Tensor(1),) * 3, num_warps=4, max_num_configs=2)

    @tw.function
    def triple(x):
        out = tw.empty_like(x)
        kernel(x, x, out)
        kernel(out, x, out)
        return out

    x = device.put(X)
    np.testing.assert_array_equal(device.get(triple(x)), 3 * X)
    assert triple.explain(x).count(" µs  BLOCK=") == 2
    triple.prepare(tw.Spec((tw.Dim("n", max=5000),), "float32"), targets=["cpu", "cuda:90", "hip:gfx942"])
    np.testing.assert_array_equal(reloaded(tmp_path, triple)(np.ones(4999, "f")), np.full(4999, 3))


def test_hopper_gets_tensor_maps_and_masks_go_when_the_tiles_divide(tmp_path):
    kernel = tw.make(matmul_arrangement, matmul, (Tensor(2),) * 3, schedule="persistent", kernel_name="persistent")
    kernel.prepare(*[tw.Spec((256, 256), "float16")] * 3, targets="cuda:90")
    texts = [printed.text for _, printed in kernel._launchers[0]._kernels.values()]
    assert any(text.count("_desc.") == 4 and "tl.load" not in text for text in texts)
    assert not any("mask" in text for text in texts) and "mask" in kernel.source
    tw.save(tmp_path / "matmul.twb", [kernel])
    assert b'"tensor-maps"' in (tmp_path / "matmul.twb").read_bytes()


def test_the_printed_kernel_is_the_golden_one(request):
    source = tw.make(matmul_arrangement, matmul, (Tensor(shape=tuple(sizes)) for sizes in ("mk", "kn", "mn"))).source
    assert source == (request.path.parent / "golden/matmul.txt").read_text()
    assert ast.parse(source) and max(map(len, source.splitlines())) <= 120


def test_the_language_has_real_names():
    assert set(tl.__all__) <= set(vars(ntl)) and ntl.dot is tl.dot and callable(ntl.libdevice.tanh)
