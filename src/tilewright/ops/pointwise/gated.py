"""Gated activations."""

from __future__ import annotations

from ... import language as ntl
from ...errors import RefusedError
from ...trace.tensor import SymTensor
from ..core import checks, scalars
from ..core.checks import FLOATS, Application, Tile
from ..core.registry import operator
from ..reduce import rows


def _silu(gate: Tile, up: Tile, out: Tile) -> None:
    out.store(scalars.silu(gate.to(ntl.float32)) * up)


def _gelu(gate: Tile, up: Tile, out: Tile) -> None:
    out.store(scalars.gelu(gate.to(ntl.float32)) * up)


def _gelu_tanh(gate: Tile, up: Tile, out: Tile) -> None:
    out.store(scalars.gelu_by_tanh(gate.to(ntl.float32)) * up)


def _gated(name: str, application: Application, input: SymTensor, out: SymTensor | None) -> SymTensor:
    checks.tensor("input", input, range(1, 17), FLOATS)
    half, odd = divmod(input.shape[-1], 2)
    if odd:
        raise RefusedError(f"the last dimension of input must have two equal halves, but its size is {input.shape[-1]}")
    gate, up = input.narrow(-1, 0, half), input.narrow(-1, half, half)
    out = checks.output(out, gate.shape, input.element, in_place=(gate, up))
    rows.map_rows(name, application, gate, up, out)
    return out


@operator
def silu_and_mul(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """`silu(gate) * up`, for the two halves of the last dimension of `input`. `out` may be either half."""
    return _gated("silu_and_mul", _silu, input, out)


@operator
def gelu_and_mul(input: SymTensor, approximate: str = "none", *, out: SymTensor | None = None) -> SymTensor:
    """`gelu(gate) * up`, for the two halves of the last dimension of `input`. `approximate` is "none" or "tanh".
    `out` may be either half.
    """
    if approximate not in ("none", "tanh"):
        raise RefusedError(f"approximate must be 'none' or 'tanh', but is {approximate!r}")
    return _gated("gelu_and_mul", _gelu if approximate == "none" else _gelu_tanh, input, out)
