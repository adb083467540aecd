"""A function's results for PyTorch's fake tensors, whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .. import _native
from ..backends.registry import parse_target
from ..jit.function import Function
from ..plan.dtypes import as_dtype
from ..plan.expr import OPERATIONS, Expr, bits_of, next_power_of_2
from ..plan.values import Form, TensorInfo
from ..trace.launches import Launched
from ..trace.oracle import CallOracle
from ..trace.run import bind_specs, trace
from ..trace.tensor import SymTensor
from ..trace.tracer import HostCode, Tracer, tensors_in

_SYMBOLIC = {op: OPERATIONS[op] for op in "add sub mul floordiv mod floor ceil fadd fsub fmul fdiv".split()}
_SYMBOLIC |= {"min": torch.sym_min, "max": torch.sym_max, "to_float": torch.sym_float}
_BRANCHING = ("eq", "lt", "feq", "flt", "select")
_APART = 2**44  # the pretended distance between two storages


class _ShapeTracer(Tracer):
    """Each guard can make PyTorch compile again, so this drops those that have no say in the results."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._made: dict[int, tuple[int, dict[Expr, Expr]]] = {}

    def _known(self) -> tuple[int, dict[Expr, Expr]]:
        return len(self.steps), dict(self._equal)

    def launch(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launched:
        return Launched()

    def allocate(self, *args: Any, **kwargs: Any) -> SymTensor:
        tensor = super().allocate(*args, **kwargs)
        self._made[id(tensor)] = self._known()
        return tensor

    def call(self, code: HostCode, configuration: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        before, given = self._known(), set(map(id, tensors_in((args, kwargs))))
        result = super().call(code, configuration, args, kwargs)
        made = [self._made.get(id(tensor)) for tensor in tensors_in(result) if id(tensor) not in given]
        # Once an operator has made its results, it only decides how to fill them.
        if result is None or (code.function.__module__.startswith("tilewright.ops.") and all(made)):
            count, self._equal = max([before, *filter(None, made)], key=lambda known: known[0])
            del self.steps[count:]
        return result


def _hint(number: Any) -> Any:
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number if not is_symbolic else guard_scalar(number) if number.node.hint is None else number.node.hint


class _Arguments:
    """Describes them with the numbers of PyTorch's example, and keeps the symbols in the order of the registers."""

    def __init__(self, multiprocessors: int) -> None:
        self.tensors: list[Any] = []
        self._registers: list[Any] = [multiprocessors, None]
        self._storages: list[Any] = []
        self._values: dict[Expr, Any] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(self.describe, value))
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self._storages.append(storage := value.untyped_storage())
            start = _APART * next(at for at, other in enumerate(self._storages, 1) if other is storage)
            address = start + value.storage_offset() * value.element_size()
            self._registers += [address, *value.shape, *value.stride()]
            shape, strides = (tuple(map(_hint, numbers)) for numbers in (value.shape, value.stride()))
            return TensorInfo(as_dtype(value.dtype), shape, strides, _hint(address))
        if isinstance(value, torch.dtype):
            return as_dtype(value)
        if isinstance(value, int | float | torch.SymInt | torch.SymFloat) and not isinstance(value, bool):
            self._registers.append(value)
            return _hint(value)
        return guard_scalar(value) if isinstance(value, torch.SymBool) else value

    def evaluate(self, expr: Expr) -> Any:
        """What PyTorch cannot express becomes a guard of its own."""
        if not expr.operands:
            return expr.value if expr.op == "constant" else self._registers[expr.value.register]
        if expr not in self._values:
            self._values[expr] = self._apply(expr.op, [self.evaluate(operand) for operand in expr.operands])
        return self._values[expr]

    @staticmethod
    def _apply(op: str, operands: list[Any]) -> Any:
        if op in _SYMBOLIC:
            return _SYMBOLIC[op](*operands)
        if op in _BRANCHING:
            return OPERATIONS[op](*operands)
        if op == "next_power_of_2" and (power := next_power_of_2(_hint(operands[0]))):
            torch._check(power // 2 < operands[0] <= power)
            return power
        return OPERATIONS[op](*map(guard_scalar, operands))

    def result(self, form: Form, buffers: Mapping[int, Any]) -> Any:
        if form.kind in ("tuple", "list", "dict"):
            return [self.result(item, buffers) for item in form.items]
        if form.kind != "tensor":
            number = self.evaluate(form.value) if isinstance(form.value, Expr) else form.value
            return bool(number) if form.kind == "bool" else number
        memory, view = form.value.memory, form.value.view
        base = buffers[memory] if memory in buffers else self.tensors[memory]
        if view is None:
            return base
        start = base.storage_offset() + self.evaluate(form.value.offset) // base.element_size()
        shape, strides = (list(map(self.evaluate, exprs)) for exprs in (view.shape, view.strides))
        return base.as_strided(shape, strides, start).view(getattr(torch, view.dtype.name))


def fake_results(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """With each container as a list."""
    given = bind_specs(function._code, function._interface, function._bind(*args, **kwargs))
    device = next(leaf for leaf in torch.utils._pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor)).device
    kind = 1 if device.type in ("cpu", "meta") else 10 if torch.version.hip else 2
    session = _native.Session(kind, device.index or 0, 0)
    arguments = _Arguments(session.multiprocessors)
    values = [arguments.describe(value) for value in given.values()]
    oracle = CallOracle(session.index, session.model, session.multiprocessors, None)
    with torch.utils._python_dispatch._disable_current_modes():
        configuration, target = function._function.configuration, parse_target(session.target)
        traced = trace(function._code, configuration, values, target, oracle, kind=_ShapeTracer)
    if traced.result is None:
        assert traced.refusal
        raise traced.refusal
    for guard, value in ((step.guard, step.value) for step in traced.tracer.steps if step.guard.kind != "preference"):
        found = bits_of(guard_scalar(arguments.evaluate(guard.expr)))
        assert found == value, guard
    buffers = {
        memory: arguments.tensors[0].new_empty_strided(
            *(list(map(arguments.evaluate, exprs)) for exprs in (layout.shape, layout.strides)),
            dtype=getattr(torch, layout.dtype.name),
        )
        for memory, layout in traced.returned.items()
    }
    return arguments.result(traced.result, buffers)
