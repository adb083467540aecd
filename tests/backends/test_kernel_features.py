"""Each part of Triton's language gives NumPy's answer, on every device."""

import math

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.language.extra import libdevice

import tilewright as tw


def run(device, kernel, *arguments, grid=(1,), **options):
    """Launches the kernel on copies of the arrays, and returns those."""

    @tw.function
    def launch(*values):
        kernel[grid](*values, **options)

    placed = [device.put(value) if isinstance(value, np.ndarray) else value for value in arguments]
    launch(*placed)
    return [device.get(value) for value, given in zip(placed, arguments, strict=True) if isinstance(given, np.ndarray)]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


@triton.jit
def convert(x, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < n).to(out.dtype.element_ty), index < n)


def converted(device, values, dtype):
    grid = (triton.cdiv(values.size, 1024),)
    return run(device, convert, values, np.zeros(values.size, dtype), values.size, grid=grid, BLOCK=1024)[1]


NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_float_widens_exactly_and_floats_round_to_the_nearest_even(device, dtype):
    size = np.dtype(dtype).itemsize
    every = np.arange(256**size).astype(f"u{size}").view(dtype)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(converted(device, every, np.float32), wide)

    finite = np.unique(wide[np.isfinite(wide)])
    ties = finite[:-1] / 2 + finite[1:] / 2
    values = np.concatenate(
        [finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [np.nan]], dtype="f"
    )
    if size == 2:
        values = np.concatenate([values, np.float32([np.inf, -np.inf, 3.4e38, 65520, 1e-45])])
    np.testing.assert_array_equal(converted(device, values, dtype).astype("f"), values.astype(dtype).astype("f"))


def test_eight_bit_floats_saturate_and_doubles_round_once(device):
    large = np.float32([1e9, -1e9, 449])
    assert converted(device, large, ml_dtypes.float8_e4m3fn).astype("f").tolist() == [448, -448, 448]
    just_past_a_tie = np.float64([1 + 2**-11 + 2**-40])
    assert converted(device, just_past_a_tie, np.float16)[0] == 1 + 2**-10


def test_floats_out_of_an_integers_range_saturate(device):
    values = np.float32([3e9, -3e9, np.nan, -2.9, 2.9, np.inf])
    assert converted(device, values, np.int32).tolist() == [2**31 - 1, -(2**31), 0, -2, 2, 2**31 - 1]


@triton.jit
def maths(x, out, N: tl.constexpr):
    index = tl.arange(0, N)
    v = tl.load(x + index)
    results = (
        tl.exp(v), tl.exp2(v), tl.log(v), tl.log2(v), tl.erf(v), libdevice.tanh(v), tl.sqrt_rn(v), tl.floor(v),
        tl.ceil(v), libdevice.sin(v), libdevice.expm1(v), libdevice.atan2(v, 2.0), libdevice.erfc(v), libdevice.cbrt(v),
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + index, results[row])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_maths_is_accurate_and_keeps_special_values(device):
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1, 88.7, 89, -87, -103, -200, 1e-40, 1e30, 127.9, -149, 4.1]
    x = np.concatenate([special, np.linspace(-20, 20, 504), normal(504) * np.logspace(-8, 0.5, 504)], dtype="f")
    functions = [np.exp, np.exp2, np.log, np.log2, np.vectorize(math.erf), np.tanh, np.sqrt, np.floor, np.ceil, np.sin]
    functions += [np.expm1, lambda v: np.arctan2(v, 2), np.vectorize(math.erfc), np.cbrt]
    found = run(device, maths, x, np.zeros((len(functions), 1024), "f"), N=1024)[1]
    # A GPU's fast forms lose a few digits, and flush what is too small to be normal.
    cpu = device.name == "cpu"
    kept = np.full(1024, True) if cpu else x != np.float32(1e-40)
    for row, function in zip(found, functions, strict=True):
        expected = function(x.astype("d")).astype("f")
        np.testing.assert_allclose(row[kept], expected[kept], rtol=4e-7 if cpu else 2e-5, atol=2e-45 if cpu else 1e-6)


@triton.jit
def inverses(x, out, N: tl.constexpr):
    index = tl.arange(0, N)
    v = tl.load(x + index)
    tl.store(out + index, tl.erf(libdevice.erfinv(v)))
    tl.store(out + N + index, libdevice.normcdf(libdevice.normcdfinv(tl.abs(v))))
    tl.store(out + 2 * N + index, libdevice.cyl_bessel_i0(v * 20))
    tl.store(out + 3 * N + index, libdevice.cospi(v * 3))


def test_libdevice_functions_that_the_c_library_lacks(device):
    x = np.linspace(-0.999999, 0.999999, 64)
    found = run(device, inverses, x, np.zeros((4, 64)), N=64)[1]
    np.testing.assert_allclose(found, [x, abs(x), np.i0(x * 20), np.cos(np.pi * x * 3)], rtol=1e-11)


@triton.jit
def welford(mean_a, m2_a, count_a, mean_b, m2_b, count_b):
    count = count_a + count_b
    delta = mean_b - mean_a
    return mean_a + delta * count_b / count, m2_a + m2_b + delta * delta * count_a * count_b / count, count


@triton.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@triton.jit
def folds(x, sums, maxima, places, variances, scans, AXIS: tl.constexpr):
    flat = tl.arange(0, 4 * 8 * 128)
    v = tl.load(x + flat).reshape(4, 8, 128)
    kept = tl.arange(0, 4 * 8 * 128 // v.shape[AXIS])
    tl.store(sums + kept, tl.sum(v, AXIS).ravel())
    largest, place = tl.max(v, AXIS, return_indices=True)
    tl.store(maxima + kept, largest.ravel())
    tl.store(places + kept, place.ravel())
    _, m2, count = tl.reduce((v, tl.zeros_like(v), tl.full(v.shape, 1, tl.float32)), AXIS, welford)
    tl.store(variances + kept, (m2 / count).ravel())
    tl.store(scans + flat, tl.cumsum(v, AXIS, reverse=True).ravel())
    tl.store(scans + 4096 + flat, tl.associative_scan((tl.full(v.shape, 0.5, tl.float32), v), AXIS, compose)[1].ravel())


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_reductions_and_scans_with_any_combiner(device, axis):
    x = normal(4, 8, 128)
    kept = np.zeros_like(x.sum(axis))
    outputs = kept, kept, kept.astype(np.int32), kept, np.zeros((2, *x.shape), "f")
    _, sums, maxima, places, variances, scans = run(device, folds, x, *outputs, AXIS=axis)
    np.testing.assert_allclose(sums, x.sum(axis), atol=2e-5)
    np.testing.assert_array_equal([maxima, places], [x.max(axis), x.argmax(axis)])
    np.testing.assert_allclose(variances, x.var(axis), rtol=1e-4)
    np.testing.assert_allclose(scans[0], np.flip(np.flip(x, axis).cumsum(axis), axis), atol=5e-5)
    decayed = np.apply_along_axis(lambda line: np.convolve(line, 0.5 ** np.arange(len(line)))[: len(line)], axis, x)
    np.testing.assert_allclose(scans[1], decayed, atol=1e-5)


@triton.jit
def rearrange(x, picks, out, counts):
    flat = tl.arange(0, 128)
    v, pick = tl.load(x + flat), tl.load(picks + flat)
    even, odd = tl.split(v.reshape(64, 2))
    tl.store(out + flat, tl.join(odd, even).ravel())
    tl.store(out + 128 + flat, v.reshape(2, 4, 16).permute(2, 0, 1).ravel())
    tl.store(out + 256 + flat, tl.gather(v.reshape(8, 16), pick.reshape(8, 16), 1).ravel())
    tl.store(out + 384 + flat, tl.sort(v.reshape(4, 32), descending=True).ravel())
    tl.store(out + 512 + flat, tl.flip(v, 0))
    tl.store(counts + tl.arange(0, 32), tl.histogram(pick, 32, mask=flat < 100))


def test_tiles_can_be_rearranged_sorted_and_counted(device):
    x, picks = normal(128), np.random.default_rng(0).integers(0, 16, 128, np.int32)
    _, _, out, counts = run(device, rearrange, x, picks, np.zeros((5, 128), "f"), np.zeros(32, np.int32))
    expected = [x.reshape(64, 2)[:, ::-1], x.reshape(2, 4, 16).transpose(2, 0, 1)]
    expected += [np.take_along_axis(x.reshape(8, 16), picks.reshape(8, 16), 1), -np.sort(-x.reshape(4, 32)), x[::-1]]
    np.testing.assert_array_equal(out, [part.ravel() for part in expected])
    np.testing.assert_array_equal(counts, np.bincount(picks[:100], minlength=32))


@triton.jit
def product(a, b, c, B: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    left = tl.load(a + tl.arange(0, B * M * K)).reshape(B, M, K)
    right = tl.load(b + tl.arange(0, B * N * K)).reshape(B, N, K).trans(0, 2, 1)
    tl.store(
        c + tl.arange(0, B * M * N), tl.dot(left, right, input_precision="ieee", out_dtype=c.dtype.element_ty).ravel()
    )


@pytest.mark.parametrize(
    ("dtype", "total"),
    [("f", "f"), ("e", "f"), (ml_dtypes.bfloat16, "f"), (ml_dtypes.float8_e4m3fn, "f"), ("i1", "i4"), ("d", "d")],
)
def test_batched_dot_is_exact_on_small_integers(device, dtype, total):
    random = np.random.default_rng(1)
    a, b = random.integers(-4, 5, (2, 16, 32)), random.integers(-4, 5, (2, 64, 32))
    c = run(device, product, a.astype(dtype), b.astype(dtype), np.zeros((2, 16, 64), total), B=2, M=16, N=64, K=32)[2]
    np.testing.assert_array_equal(c, a @ b.transpose(0, 2, 1))


@triton.jit
def contend(x, floats, halves, ints, lock, n):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    v = tl.load(x + index, index < n)
    tl.atomic_add(floats + index % 4, v.to(tl.float32), index < n)
    tl.atomic_min(floats + 4 + index * 0, v.to(tl.float32), index < n)
    tl.atomic_add(halves + index % 64, 1, index < n)
    tl.atomic_max(ints + index * 0, v, index < n)
    tl.atomic_xor(ints + 1 + index * 0, v, index < n)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(ints + 2, tl.load(ints + 2, volatile=True) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_atomics_lose_no_update(device):
    x = np.random.default_rng(2).integers(-50, 50, 100_000, np.int32)
    zeros = np.zeros(5, "f"), np.zeros(64, "e"), np.zeros(3, np.int32), np.zeros(1, np.int32)
    _, floats, halves, ints, _ = run(device, contend, x, *zeros, x.size, grid=(1563,))
    assert floats.tolist() == [*x.reshape(-1, 4).sum(0), x.min()]
    assert halves.tolist() == np.bincount(np.arange(x.size) % 64).tolist()
    assert ints.tolist() == [x.max(), np.bitwise_xor.reduce(x), 1563]


@triton.jit(noinline=True)
def collatz_step(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def control(steps, fibonacci, skipped, FLIP: tl.constexpr):
    program = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + 2 * tl.program_id(2))
    if program == skipped:
        return
    n, count = program + 1, 0
    while n != 1:
        n, count = collatz_step(n), count + 1
    tl.store(steps + program, count)
    index = tl.arange(0, 4)
    a, b = index[:, None] + 0 * index[None, :], tl.full((4, 4), 1, tl.int32)
    for turn in range(program, 0, -1):
        if turn % 3 == 0:
            a = tl.trans(a) if FLIP else -a
        a, b = b, a + b
    tl.store(fibonacci + program * 16 + index[:, None] * 4 + index[None, :], a)


def test_loops_branches_calls_and_early_returns(device):
    flip = device.name == "cpu"  # Triton's GPU compiler never finishes with a transpose in this loop
    zeros = np.full(12, -1, np.int32), np.zeros((12, 4, 4), np.int32)
    steps, tiles = run(device, control, *zeros, 5, grid=(3, 2, 2), FLIP=flip)
    assert steps.tolist() == [0, 1, 7, 2, 5, -1, 16, 3, 19, 6, 14, 9]
    for program in set(range(12)) - {5}:
        a, b = np.arange(4)[:, None] + np.zeros((4, 4), int), np.ones((4, 4), int)
        for turn in range(program, 0, -1):
            a, b = b, (a if turn % 3 else a.T if flip else -a) + b
        np.testing.assert_array_equal(tiles[program], a)


@triton.jit
def draw(out, uniform, seed):
    index = tl.arange(0, 4096)
    tl.store(out + index, tl.randint(seed, index))
    tl.store(uniform + index, tl.randn(seed, index))


def test_random_numbers_are_philox(device):
    ints, normals = run(device, draw, np.zeros(4096, np.uint32), np.zeros(4096, "f"), 2**40 + 7)
    counter, key = [np.arange(4096, dtype=np.uint64), *[np.zeros(4096, np.uint64)] * 3], [7, 2**8]
    for _ in range(10):
        a, b = counter[0] * np.uint64(0xD2511F53), counter[2] * np.uint64(0xCD9E8D57)
        counter = [b >> 32 ^ counter[1] ^ key[0], b % 2**32, a >> 32 ^ counter[3] ^ key[1], a % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    np.testing.assert_array_equal(ints, counter[0])
    assert abs(normals.mean()) < 0.06 and abs(normals.std() - 1) < 0.06


@triton.jit
def shift_in_place(x, N: tl.constexpr):
    index = tl.arange(0, N)
    before = tl.load(x + index)
    tl.debug_barrier()
    tl.store(x + index + 1, before)
    tl.debug_barrier()
    tl.store(x + N + 1 + index, before + tl.load(x + index))


def test_no_load_moves_past_a_store(device):
    x = np.arange(129, dtype="f")
    found = run(device, shift_in_place, x, N=64)[0]
    shifted = np.concatenate([x[:1], x[:64]])
    np.testing.assert_array_equal(found, np.concatenate([shifted, x[:64] + shifted[:64]]))


@triton.jit
def blocks(x, out, rows, columns):
    source = tl.make_tensor_descriptor(x, (rows, columns), (columns, 1), (8, 16))
    total = tl.zeros((8, 16), tl.float32)
    for start in range(0, columns, 16):
        total += source.load([-2, start])
    tl.store(out + tl.arange(0, 128).reshape(8, 16), total)


def test_descriptors_pad_on_both_sides(device):
    x = normal(5, 48)
    found = run(device, blocks, x, np.zeros((8, 16), "f"), 5, 48)[1]
    np.testing.assert_allclose(found, np.pad(x, ((2, 1), (0, 0))).reshape(8, 3, 16).sum(1), atol=1e-6)
