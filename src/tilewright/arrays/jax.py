"""The adapter for JAX arrays, which are immutable, and whose streams JAX keeps to itself."""

from __future__ import annotations

import jax

from ..errors import ArgumentError
from ..plan.dtypes import unpack_dtype
from .adapter import Adapter, Export, Sizes


class JaxAdapter(Adapter[jax.Array]):
    exchange = False
    immutable = True
    hides_its_streams = True

    def export(self, array: jax.Array) -> Export:
        return super().export(array.block_until_ready())

    def empty(self, like: jax.Array, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> jax.Array:
        name = unpack_dtype(dtype).name
        if not row_major:
            raise ArgumentError("a JAX array cannot hold a result that is not row-major; return it contiguous()")
        # JAX would make a narrower array in its place, which the kernel would overrun.
        if jax.dtypes.canonicalize_dtype(name) != name:
            raise ArgumentError(f"a JAX array cannot hold a result of {name} unless jax_enable_x64 is set")
        return jax.numpy.empty(shape, name, device=next(iter(like.devices())))
