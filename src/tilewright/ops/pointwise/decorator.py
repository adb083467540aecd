"""`tw.elementwise`, which makes a user's function of scalars into one of tensors, with its gradient."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from ...arrange.frontend.derivative import derivative
from ...errors import ArgumentError
from ...jit.function import Function
from ...jit.gradient import Gradient
from ...plan.dtypes import as_dtype
from ...trace.tensor import SymTensor
from ..core.checks import Operand, Tile
from ..core.promotion import compute_dtype
from .engine import ScalarFunction, elementwise_body, promoted, result_for, run


def _chain_rule(function: ScalarFunction, position: int, grad: Tile, *operands: Tile) -> Tile:
    return grad * derivative(function, position, grad, *operands)


def _backward(function: ScalarFunction, to_float: bool, grad: SymTensor, /, **operands: Operand) -> dict[str, Any]:
    """Is the rule for the gradients: one kernel for each operand that needs one."""
    routed, common = promoted(list(operands.values()), to_float)

    def by(position: int) -> SymTensor:
        out, name = result_for([grad], common, None), f"{function.__name__.strip('<>')}_backward"
        run(name, functools.partial(_chain_rule, function, position), [(grad, (compute_dtype(common),)), *routed], out)
        return out

    return {name: lambda position=position: by(position) for position, name in enumerate(operands)}


def elementwise(function: ScalarFunction | None = None, *, to_float: bool = False, dtype: object = None) -> Any:
    """Makes a function of scalars into a `tw.function` of tensors and numbers, with broadcasting, promotion and `out=`.

    With `to_float`, integers are promoted to float32. `dtype` is that of the result, if it is not the promoted one.
    Under autograd its body is differentiated.
    """
    if function is None:
        return functools.partial(elementwise, to_float=to_float, dtype=dtype)
    if not inspect.isfunction(function):
        raise ArgumentError(f"tw.elementwise takes a Python function, not a {type(function).__name__}")
    result = None if dtype is None else as_dtype(dtype)
    name = function.__name__.replace("<lambda>", "elementwise")
    made = Function(elementwise_body(name, function, to_float, result), name)
    made._set_gradient(Gradient(functools.partial(_backward, function, to_float)))
    return made
