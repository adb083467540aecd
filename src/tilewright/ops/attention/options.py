"""The options that all attention operators share, checked and put into the form that their kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...arrange.frontend.tensor import Tensor
from ...errors import RefusedError
from ...plan.dtypes import DataType, as_dtype
from ...trace import host
from ...trace.numbers import Scalar, Size, is_integer, is_number, select, specialize
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.broadcasting import all_broadcast, broadcast_argument, broadcast_shapes, broadcast_to
from .kv_cache import INDEX_DTYPES

LOG2_E = math.log2(math.e)
MAX_LENGTH = 2**30  # of a sequence: positions have 32 bits, and a window is added to them
MAX_HEAD_SIZE = 256


class ScoreOptions(NamedTuple):
    """How a kernel turns q·k into a score, and which keys a query sees. These are a kernel's last parameters.

    A field that is None leaves no code behind. A positive factor waits for the exponential, in `log2_scale`, unless a
    bias must be added to the scaled score first.
    """

    tanh_scale: Scalar | None  # under a soft cap, q·k becomes tanh(q·k * tanh_scale)
    scale: Scalar | None  # multiplies that, to give the score
    left: Size | None  # how many keys a query sees before its own position
    right: Size | None  # and after it
    log2_scale: Scalar  # a key's weight is 2 ** (score * log2_scale)

    def arguments(self) -> list[Scalar]:
        """Returns what a launch passes for these options."""
        return [value for value in self if value is not None]

    def parameters(self) -> list[Tensor | None]:
        """Returns how `make` declares these options."""
        return [None if value is None else Tensor(0) for value in self]


def score_options(
    head_size: int,
    scale: Scalar | None,
    softcap: Scalar | None,
    window_size: Sequence[Size],
    *,
    is_causal: bool = False,
    has_bias: bool = False,
) -> ScoreOptions:
    """Checks an operator's options, and returns them in the form that kernels take."""
    if not (scale is None or is_number(scale)):
        raise RefusedError(f"scale must be a number or None, not a {scale.__class__.__name__}")
    if softcap is not None and not (is_number(softcap) and softcap >= 0):
        raise RefusedError("softcap must be a positive number, or 0 or None for no cap")
    is_pair = isinstance(window_size, tuple | list) and len(window_size) == 2
    if not is_pair or not all(is_integer(side) and side >= -1 for side in window_size):
        raise RefusedError("window_size must be a pair of ints (left, right), in which -1 means no limit")
    left, right = (None if side < 0 else host.min(side, MAX_LENGTH - 1) for side in window_size)
    right = 0 if is_causal else right
    factor, tanh_scale = head_size**-0.5 if scale is None else scale, None
    if softcap is not None and softcap > 0:
        factor, tanh_scale = softcap, factor / softcap
    if has_bias:
        return ScoreOptions(tanh_scale, factor * 1.0, left, right, LOG2_E)
    if factor > 0:
        return ScoreOptions(tanh_scale, None, left, right, factor * LOG2_E)
    # Only the sign is applied early. That is exact, so it does not matter which uses of it the compiler fuses.
    return ScoreOptions(None, select(factor < 0, -1.0, 0.0), left, right, select(factor < 0, -factor * LOG2_E, 1.0))


def head_sizes(query: SymTensor, key: SymTensor, value: SymTensor, stored: DataType | None = None) -> tuple[int, int]:
    """Returns the head sizes of the keys and of the values, as constants, after checking them and the dtypes.

    Keys and values must have the dtype `stored`, by default the query's.
    """
    checks.tensor("query", query, dtypes=checks.FLOATS)
    checks.tensor("key", key, dtypes=(stored or query.element,))
    checks.tensor("value", value, dtypes=(stored or query.element,))
    if key.shape[-1] != query.shape[-1]:
        raise RefusedError(f"the head size of the query is {query.shape[-1]}, but that of the keys is {key.shape[-1]}")
    for size in (query.shape[-1], value.shape[-1]):
        if size < 1 or size > MAX_HEAD_SIZE:
            raise RefusedError(f"a head's size must be from 1 to {MAX_HEAD_SIZE}, but is {size}")
    return specialize(query.shape[-1]), specialize(value.shape[-1])


def group_size(heads: Size, key_heads: Size, enable_gqa: bool = True) -> Size:
    """Returns how many query heads share one head of keys."""
    group = heads // host.max(key_heads, 1)
    if group * key_heads != heads:
        raise RefusedError(f"the query's {heads} heads are not a multiple of the {key_heads} heads of keys")
    if not enable_gqa and (key_heads != heads) & (key_heads != 1):
        raise RefusedError(f"the query has {heads} heads and the keys have {key_heads}. Pass enable_gqa=True.")
    at_least_one: Size = host.max(group, 1)
    return at_least_one


def broadcast_query(query: SymTensor, key: SymTensor, value: SymTensor) -> SymTensor:
    """Returns the query expanded to the batch of the keys and the values, and to their heads if it has only one."""
    own, has_one_head = query.shape[:-2], query[None].shape[-3] == 1
    others = [(*x.shape[:-3], select(has_one_head, x.shape[-3], 1)) for x in (key, value) if x.ndim > 2]
    if all_broadcast(others, own):
        return query
    batch = broadcast_shapes([x.shape[:-3] for x in (query, key, value)], "the batches")
    heads = broadcast_shapes([shape[-1:] for shape in (own, *others)], "the heads")
    return broadcast_to(query, (*batch, *heads, *query.shape[-2:]))


def broadcast_mask(mask: SymTensor | None, shape: Sequence[Size]) -> SymTensor | None:
    """Checks `attn_mask`, and returns it broadcast to the shape of the scores."""
    if mask is None:
        return None
    checks.tensor("attn_mask", mask, dtypes=(as_dtype("bool"), *checks.FLOATS))
    return broadcast_argument("attn_mask", mask, shape)


def check_indices(name: str, tensor: SymTensor | None, rank: int, rows: Size) -> None:
    checks.tensor(name, tensor, rank, INDEX_DTYPES)
    assert tensor is not None
    checks.shape(name, tensor, (rows, *tensor.shape[1:]))


def count_sequences(cu_seq_q: SymTensor) -> Size:
    """Checks the starts of packed queries, and returns how many sequences there are."""
    checks.tensor("cu_seq_q", cu_seq_q, 1, INDEX_DTYPES)
    count: Size = cu_seq_q.shape[0] - 1
    host.require(count >= 0, "cu_seq_q must have one more element than there are sequences")
    return count
