"""The few `triton.jit` functions that generated kernels call.

Their text is part of the key of users' tuning results, so what they do is said above them.
"""

import triton
import triton.language as tl


# Converts a scalar or a tile of any integer type to indices.
@triton.jit
def as_indices(value):  # type: ignore[no-untyped-def]
    """Signed, and of 32 bits or more."""
    value = value + tl.full((), 0, tl.uint8).to(tl.int1)
    tl.static_assert(value.dtype.is_int(), "an index must be an integer")
    if value.dtype.primitive_bitwidth < 32:
        return value.to(tl.int32)
    elif value.dtype.is_int_unsigned():
        return value.to(tl.int64)
    else:
        return value


# Converts a tile of one element to a scalar index. In a larger tile, what is not `kept` is put out of range.
@triton.jit
def as_index(value, kept=True):  # type: ignore[no-untyped-def]
    value = as_indices(value)
    if len(value.shape) == 0:
        return value
    elif value.numel == 1:
        return tl.sum(tl.reshape(value, (1,)), 0)
    else:
        return tl.where(kept, value, -1)


# Replaces the elements that `where=` leaves out of a maximum.
@triton.jit
def least_unless(kept, values):  # type: ignore[no-untyped-def]
    if values.dtype.is_floating():
        return tl.where(kept, values, -float("inf"))
    else:
        return tl.where(kept, values, tl.full((), values.dtype.get_int_min_value(), values.dtype))


# Replaces the elements that `where=` leaves out of a minimum.
@triton.jit
def greatest_unless(kept, values):  # type: ignore[no-untyped-def]
    if values.dtype.is_floating():
        return tl.where(kept, values, float("inf"))
    else:
        return tl.where(kept, values, tl.full((), values.dtype.get_int_max_value(), values.dtype))


# Gives 2 for the best kept elements, 1 for other kept ones and 0 for the rest, so that argmax finds a kept one.
@triton.jit  # type: ignore[untyped-decorator]
def marked_best(kept, values, axis: tl.constexpr, greatest: tl.constexpr):  # type: ignore[no-untyped-def]
    best = tl.max(values, axis, keep_dims=True) if greatest else tl.min(values, axis, keep_dims=True)
    return tl.where(kept, 1 + (values == best).to(tl.int32), 0)
