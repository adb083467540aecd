"""Decides how a product with a quantized matrix is computed. `product.right` holds the packed levels."""

from __future__ import annotations

from dataclasses import replace

from .... import ops
from ....trace.numbers import Scalar, guard
from ....trace.tensor import SymTensor
from ..dispatch import pick
from ..product import Product
from . import launch, portable
from .weights import QuantizedWeight

_MOST_TOKENS = 4  # that are multiplied one at a time


def streams(product: Product, weight: QuantizedWeight) -> bool:
    """Returns whether the packed matrix is streamed past the tokens, and not dequantized first."""
    if product.left.ndim != 2:
        return False
    most = launch.MOST_TOKENS if launch.accepts(product, weight) else _MOST_TOKENS
    few = guard(product.left.shape[0] <= most, "a quantized matrix multiplies few tokens")
    return pick("matrix_vector" if few else "pointers") == "matrix_vector"


def launch_streamed(
    product: Product, weight: QuantizedWeight, norm: tuple[SymTensor, Scalar] | None = None, gated: bool = False
) -> None:
    """Computes `product.out`. `norm` is the gain and the epsilon of an RMS norm that each token goes through first.

    With `gated`, the activated product of the first half of the rows is multiplied by that of the second half.
    """
    if product.out.numel() == 0:
        return
    on_tensor_cores = launch.accepts(product, weight)
    if norm is not None and not (on_tensor_cores and launch.fuses_norm(product.left, norm[0])):
        product, norm = replace(product, left=ops.rms_norm(product.left, product.left.shape[-1:], *norm)), None
    if on_tensor_cores:
        launch.multiply(product, weight, norm, gated)
    else:
        portable.launch_matrix_vector(product, weight, gated)


def dequantized(product: Product, weight: QuantizedWeight | None) -> Product:
    """Returns the product with a temporary matrix of floats in place of a quantized one."""
    if weight is None:
        return product
    matrix = portable.dequantize(weight, product.left.element)
    return replace(product, right=matrix.expand(*product.left.shape[:-2], *matrix.shape))
