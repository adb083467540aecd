"""Rules for activations, softmaxes and dropout."""

from __future__ import annotations

from typing import Any

from ... import language as ntl
from ... import ops
from ...errors import RefusedError
from ...language import libdevice
from ...ops.core import scalars
from ...ops.core.checks import Tile
from ...trace.calls import rule
from ...trace.numbers import Scalar
from ...trace.recorder import untraceable
from ...trace.tensor import SymTensor
from .declare import library_rules, scalar_rule

library_rules("relu gelu silu sigmoid/special_expit celu threshold", writes_out=True)
library_rules("softmax/special_softmax log_softmax/special_log_softmax", autocast="float32 on GPUs")


@scalar_rule("leaky_relu")
def leaky_relu(input: Tile, negative_slope: Tile = 0.01) -> Tile:
    return ntl.where(input > 0, input, input * negative_slope)


@scalar_rule("elu")
def elu(input: Tile, alpha: Tile = 1.0, scale: Tile = 1.0, input_scale: Tile = 1.0) -> Tile:
    return scale * ntl.where(input > 0, input, alpha * libdevice.expm1(input * input_scale))


@scalar_rule("selu")
def selu(input: Tile) -> Tile:
    return elu(input, 1.6732632423543772, 1.0507009873554805)


@scalar_rule("softplus", autocast="float32 on GPUs")
def softplus(input: Tile, beta: Tile = 1.0, threshold: Tile = 20.0) -> Tile:
    return ntl.where(input * beta > threshold, input, libdevice.log1p(libdevice.exp(input * beta)) / beta)


@scalar_rule("log_sigmoid")
def log_sigmoid(input: Tile) -> Tile:
    return ntl.where(input < 0, input, 0) - libdevice.log1p(libdevice.exp(-ntl.abs(input)))


@scalar_rule("mish")
def mish(input: Tile) -> Tile:
    return input * libdevice.tanh(libdevice.log1p(libdevice.exp(input)))


@scalar_rule("hardsigmoid")
def hardsigmoid(input: Tile) -> Tile:
    return ntl.where(input > 3, 6, scalars.relu(input + 3)) / 6


@scalar_rule("hardswish")
def hardswish(input: Tile) -> Tile:
    return input * hardsigmoid(input)


@rule("hardtanh")
def hardtanh(input: SymTensor, min_val: Scalar = -1, max_val: Scalar = 1) -> SymTensor:
    bounds = [bound if input.is_floating_point() else int(bound) for bound in (min_val, max_val)]
    return ops.clamp(input, *bounds)


@rule("relu6")
def relu6(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    return ops.clamp(input, 0, 6, out=out)


@rule("prelu", autocast="lower")
def prelu(input: SymTensor, weight: SymTensor) -> SymTensor:
    slopes = weight.reshape(-1, *[1] * (input.ndim - 2)) if input.ndim > 1 else weight.reshape(())
    return ops.where(ops.gt(input, 0), input, ops.mul(input, slopes))


@rule("glu")
def glu(input: SymTensor, dim: int = -1) -> SymTensor:
    half, odd = divmod(input.size(dim), 2)
    if odd:
        raise RefusedError(f"glu: dimension {dim} of the shape {input.shape} cannot be halved")
    return ops.mul(input.narrow(dim, 0, half), ops.sigmoid(input.narrow(dim, half, half)))


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(input: SymTensor, p: Scalar, train: Any) -> SymTensor:
    if train and p != 0:
        raise untraceable("dropout would draw from PyTorch's generator", "Use tilewright.ops.dropout with a seed.")
    return input
