"""Thirteen kernels in the arrange-and-apply language. The first ones use only what NineToothed has too."""

import functools

import tilewright
import tilewright.language as ntl
from tilewright import Symbol, Tensor, block_size

# ---- Elementwise


def flat(*tensors, BLOCK_SIZE=block_size(upper_bound=4096)):
    return tuple(tensor.flatten().tile((BLOCK_SIZE,)) if tensor.ndim else tensor for tensor in tensors)


def add_application(x, y, out):
    out = x + y


def dropout_application(x, p, seed, out):
    out = ntl.where(ntl.rand(seed, x.offsets()) >= p, x / (1 - p), 0)


add = tilewright.make(flat, add_application, (Tensor(1), Tensor(1), Tensor(1)))
dropout = tilewright.make(flat, dropout_application, (Tensor(2), Tensor(0), Tensor(0), Tensor(2)))

# ---- One row for each program

COLUMNS = Symbol("COLUMNS", constexpr=True)


def softmax_arrangement(x, out):
    return x.tile((1, COLUMNS)), out.tile((1, COLUMNS))


def softmax_application(x, out):
    row = ntl.cast(x, ntl.float32)
    weights = ntl.exp(row - ntl.max(row))
    out = weights / ntl.sum(weights)


def rms_norm_arrangement(x, weight, eps, out):
    rows = x.tile((1, COLUMNS))
    return rows, weight.tile((1, COLUMNS)).expand((rows.shape[0], -1)), eps, out.tile((1, COLUMNS))


def rms_norm_application(x, weight, eps, out):
    row = ntl.cast(x, ntl.float32)
    out = row * ntl.rsqrt(ntl.sum(row * row) / x.source.shape[-1] + eps) * weight


softmax = tilewright.make(softmax_arrangement, softmax_application, (Tensor(2, other=float("-inf")), Tensor(2)))
rms_norm = tilewright.make(rms_norm_arrangement, rms_norm_application, (Tensor(2), Tensor(2), Tensor(0), Tensor(2)))

# ---- Matrix products


def matmul_arrangement(a, b, c, BLOCK_M=block_size(), BLOCK_N=block_size(), BLOCK_K=block_size()):
    c_tiles = c.tile((BLOCK_M, BLOCK_N))
    a_rows = a.tile((BLOCK_M, BLOCK_K)).tile((1, -1)).expand((-1, c_tiles.shape[1]))
    a_rows.dtype = a_rows.dtype.squeeze(0)
    b_columns = b.tile((BLOCK_K, BLOCK_N)).tile((-1, 1)).expand((c_tiles.shape[0], -1))
    b_columns.dtype = b_columns.dtype.squeeze(1)
    return a_rows, b_columns, c_tiles


def matmul_application(a, b, c):
    total = ntl.zeros(c.shape, dtype=ntl.float32)
    for k in range(a.shape[0]):
        total += ntl.dot(a[k], b[k])
    c = total


def addmm_arrangement(bias, a, b, beta, alpha, c):
    a_rows, b_columns, c_tiles = matmul_arrangement(a, b, c)
    return bias.tile(c_tiles.dtype.shape), a_rows, b_columns, beta, alpha, c_tiles


def addmm_application(bias, a, b, beta, alpha, c):
    product = ntl.zeros(c.shape, dtype=ntl.float32)
    matmul_application(a, b, product)
    c = beta * bias + alpha * product


def bmm_arrangement(a, b, c, BLOCK_M=block_size(), BLOCK_N=block_size(), BLOCK_K=block_size()):
    c_tiles = c.tile((1, BLOCK_M, BLOCK_N))
    a_rows = a.tile((1, BLOCK_M, BLOCK_K)).tile((1, 1, -1)).expand((-1, -1, c_tiles.shape[2]))
    b_columns = b.tile((1, BLOCK_K, BLOCK_N)).tile((1, -1, 1)).expand((-1, c_tiles.shape[1], -1))
    a_rows.dtype, b_columns.dtype = a_rows.dtype.squeeze((0, 1)), b_columns.dtype.squeeze((0, 2))
    for holder in (a_rows.dtype, b_columns.dtype, c_tiles):
        holder.dtype = holder.dtype.squeeze(0)
    return a_rows, b_columns, c_tiles


def conv2d_arrangement(x, weight, out):
    """Each window of the input becomes a row of a matrix."""
    windows = x.tile((1, *weight.shape[1:]), strides=(-1, -1, 1, 1)).squeeze(1)
    windows.dtype = windows.dtype.squeeze(0)
    rows = windows.ravel().flatten(end_dim=3).flatten(start_dim=1)
    columns = weight.flatten(start_dim=1).permute((1, 0))
    return matmul_arrangement(rows, columns, out.permute((0, 2, 3, 1)).flatten(end_dim=3))


FIXED = {"constexpr": True}
matmul = tilewright.make(matmul_arrangement, matmul_application, (Tensor(2), Tensor(2), Tensor(2)))
addmm = tilewright.make(addmm_arrangement, addmm_application, tuple(map(Tensor, (2, 2, 2, 0, 0, 2))))
bmm = tilewright.make(bmm_arrangement, matmul_application, (Tensor(3), Tensor(3), Tensor(3)))
conv2d = tilewright.make(conv2d_arrangement, matmul_application, tuple(Tensor(4, shape_options=FIXED) for _ in "xwo"))

# ---- Pooling

WINDOW = Symbol("WINDOW", constexpr=True)


def max_pool_arrangement(x, out, BLOCK_SIZE=block_size()):
    windows = x.tile((1, 1, WINDOW, WINDOW), floor_mode=True).ravel().flatten(end_dim=4).flatten(start_dim=1)
    return windows.tile((BLOCK_SIZE, -1)).squeeze(1), out.flatten().tile((BLOCK_SIZE,))


def max_pool_application(x, out):
    out = ntl.max(x, axis=1)


max_pool = tilewright.make(max_pool_arrangement, max_pool_application, (Tensor(4, other=float("-inf")), Tensor(4)))

# ---- Attention, on tensors of shape (batch, heads, positions, head size)


def attention_arrangement(
    q, k, v, out, group, BLOCK_M=block_size(upper_bound=128), BLOCK_N=block_size(upper_bound=128)
):
    """`group` query heads share each head of keys and values."""

    def queries(tensor):
        tiles = tensor.tile((1, 1, BLOCK_M, -1)).tile((1, group, 1, 1))
        tiles.dtype.dtype = tiles.dtype.dtype.squeeze((0, 1))
        tile = tiles.dtype.dtype
        tiles.dtype.dtype = None
        tiles = tiles.ravel()[:, :, :, 0, 0, :, 0, 0].permute((0, 1, 3, 2))
        tiles.dtype = tile
        return tiles

    def keys(tensor):
        tiles = tensor.tile((1, 1, BLOCK_N, -1)).tile((1, 1, -1, 1)).expand((-1, -1, group, q_tiles.shape[3]))
        tiles.dtype = tiles.dtype.squeeze((0, 1, 3))
        tiles.dtype.dtype = tiles.dtype.dtype.squeeze((0, 1))
        return tiles

    q_tiles = queries(q)
    return q_tiles, keys(k), keys(v), queries(out)


def attend(state, scores, values):
    """Folds a tile of scores, in units of log 2, into a running softmax."""
    largest, weight, total = state
    new_largest = ntl.maximum(largest, ntl.max(scores, 1))
    shrink = ntl.exp2(largest - new_largest)
    weights = ntl.exp2(scores - new_largest[:, None])
    total = ntl.dot(weights.to(values.dtype), values, total * shrink[:, None])
    return new_largest, weight * shrink + ntl.sum(weights, 1), total


def start_attending(q):
    largest = ntl.full((q.shape[0],), float("-inf"), ntl.float32)
    return largest, ntl.zeros((q.shape[0],), ntl.float32), ntl.zeros(q.shape, ntl.float32)


def attention_application(q, k, v, out):
    scale = 1.44269504 * ntl.rsqrt(q.shape[1] * 1.0)
    largest, weight, total = start_attending(q)
    rows, block = q.offsets(2), k.dtype.shape[0]
    unmasked = ntl.min(rows) // block
    for i in range(unmasked):
        largest, weight, total = attend((largest, weight, total), ntl.dot(q, ntl.trans(k[i])) * scale, v[i])
    for i in range(unmasked, ntl.max(rows) // block + 1):
        scores = ntl.where(
            k[i].offsets(2)[None, :] <= rows[:, None], ntl.dot(q, ntl.trans(k[i])) * scale, float("-inf")
        )
        largest, weight, total = attend((largest, weight, total), scores, v[i])
    out = total / weight[:, None]


def causal_attention(group):
    sizes = {"shape_options": (None, None, None, FIXED)}
    q, k = Tensor(shape=("B", "H", "T", "D"), **sizes), Tensor(shape=("B", "G", "T", "D"), **sizes)
    return tilewright.make(functools.partial(attention_arrangement, group=group), attention_application, (q, k, k, q))


def paged_arrangement(q, keys, values, table, lengths, out):
    """One program for each sequence and head of keys. The cache is (pages, heads, page size, head size)."""

    def queries(tensor):
        tiles = tensor.tile((1, 1, 16, -1)).squeeze((2, 3))
        tiles.dtype = tiles.dtype.squeeze((0, 1))
        return tiles

    def pages(cache):
        tiles = cache.tile((1, 1, -1, -1)).tile((-1, 1, 1, 1)).squeeze((2, 3)).expand((q.shape[0], -1))
        tiles.dtype = tiles.dtype.squeeze((1, 2, 3))
        tiles.dtype.dtype = tiles.dtype.dtype.squeeze((0, 1))
        return tiles

    rows = table.tile((1, -1)).expand((-1, q.shape[1]))
    rows.dtype = rows.dtype.squeeze(0)
    return queries(q), pages(keys), pages(values), rows, lengths.unsqueeze(1).expand((-1, q.shape[1])), queries(out)


def paged_application(q, keys, values, table, lengths, out):
    scale, page = 1.44269504 * ntl.rsqrt(q.shape[1] * 1.0), keys.dtype.shape[0]
    largest, weight, total = start_attending(q)
    for i in range(ntl.cdiv(lengths, page)):
        used = i * page + ntl.arange(0, page) < lengths
        scores = ntl.where(used[None, :], ntl.dot(q, keys[table[i]].T) * scale, float("-inf"))
        largest, weight, total = attend((largest, weight, total), scores, values[table[i]].load(where=used[:, None]))
    out = total / weight[:, None]


QUERIES, CACHE = Tensor(shape=("B", "H", "G", "D")), Tensor(shape=("P", "H", "S", "D"))
paged_decoding = tilewright.make(
    paged_arrangement,
    paged_application,
    (QUERIES, CACHE, CACHE, Tensor(shape=("B", None)), Tensor(shape=("B",)), QUERIES),
)

# ---- Rotary embedding, in place, on (positions, heads, head size) with tables of (positions, head size / 2)


def rope_arrangement(x, cos, sin):
    half = cos.shape[1]
    halves = x.tile((1, -1, half)).tile((1, 1, 2)).squeeze((1, 2))
    halves.dtype = halves.dtype.squeeze((0, 1))
    halves.dtype.dtype = halves.dtype.dtype.squeeze(0)
    return halves, cos.tile((1, -1)).squeeze(1), sin.tile((1, -1)).squeeze(1)


def rope_application(x, cos, sin):
    first, second = x[0], x[1]
    x[0] = first * cos - second * sin
    x[1] = first * sin + second * cos


HALF = Symbol("HALF")
TABLE = Tensor(shape=("T", HALF))
rope = tilewright.make(rope_arrangement, rope_application, (Tensor(shape=("T", None, 2 * HALF)), TABLE, TABLE))

# ---- Split-K: several programs add into each tile of a result that starts as zeros


def split_k_arrangement(a, b, c, BLOCK_M=16, BLOCK_N=64, BLOCK_K=64, STEPS=4):
    c_tiles = c.tile((BLOCK_M, BLOCK_N))
    a_runs = a.tile((BLOCK_M, BLOCK_K)).tile((1, STEPS)).unsqueeze(1).expand((-1, c_tiles.shape[1], -1))
    b_runs = b.tile((BLOCK_K, BLOCK_N)).tile((STEPS, 1)).permute((1, 0)).unsqueeze(0).expand((c_tiles.shape[0], -1, -1))
    a_runs.dtype, b_runs.dtype = a_runs.dtype.squeeze(0), b_runs.dtype.squeeze(1)
    return a_runs, b_runs, c_tiles.unsqueeze(2).expand((-1, -1, a_runs.shape[2]))


def split_k_application(a, b, c):
    part = ntl.zeros(c.shape, dtype=ntl.float32)
    matmul_application(a, b, part)
    c.atomic_add(part)


split_k = tilewright.make(
    split_k_arrangement,
    split_k_application,
    (Tensor(shape=("M", "K")), Tensor(shape=("K", "N")), Tensor(shape=("M", "N"))),
)
