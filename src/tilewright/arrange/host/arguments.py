"""Checks one call's arguments against their declarations, and gives each symbol its value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import triton

from ...errors import RefusedError
from ...trace import host, layouts
from ...trace.numbers import Size, is_integer, is_number, is_symbolic, specialize
from ...trace.tensor import SymTensor
from ..frontend.algebra import (
    OPERATIONS,
    Atom,
    Call,
    Expr,
    Variable,
    atom_of,
    evaluate,
    padded,
    variables_in,
)
from ..frontend.parameters import Argument


class CallValues:
    """The tensors and symbols of one call. Calling it evaluates an expression, as a traced size."""

    def __init__(self) -> None:
        self.values: dict[Atom, Any] = {}
        self.tensors: dict[str, Any] = {}  # by argument; for a jagged one, its values
        self.offsets: dict[str, SymTensor] = {}
        self.meta_tensors: set[str] = set()
        self.shapes: dict[str, layouts.Shape] = {}

    def __call__(self, expr: Expr) -> Any:
        return evaluate(expr, self._value_of)

    def _value_of(self, atom: Atom) -> Any:
        if isinstance(atom, Call) and atom not in self.values:
            a, b = self(atom.operands[0]), self(atom.operands[-1])
            if atom.op == "padded":
                self.values[atom] = max(int(triton.next_power_of_2(a)), 1) if is_symbolic(a) else padded(a)
            elif atom.op in ("max", "fixed"):
                self.values[atom] = host.max(a, b) if atom.op == "max" else specialize(a)
            else:  # only an empty dimension gives a divisor of 0
                self.values[atom] = OPERATIONS[atom.op](a, host.max(b, 1))
        return self.values[atom] * 1

    def describe(self) -> str:
        return ", ".join(f"{name}: {'×'.join(map(str, shape))}" for name, shape in self.shapes.items() if shape)

    def itemsize(self, argument: Argument) -> int:
        return int(self.tensors[argument.name].element.itemsize)

    def read(self, argument: Argument, value: object, written: bool) -> None:
        """Checks one argument, and records its tensor, shape and strides."""
        name, declared = argument.name, argument.declared
        if declared.constexpr or (not argument.rank and is_number(value)):
            if isinstance(value, SymTensor):
                raise RefusedError(f"{name} is a constant of the kernel, so it cannot be a tensor on the device")
            if written:
                raise RefusedError(f"{name} is written to, so it must be a 0-D tensor and not a number")
            self.tensors[name] = value if declared.value is None else declared.value
            return
        rank = argument.rank
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and not declared.jagged_dim:
            return self._read_meta_tensor(argument, *value)
        if declared.jagged_dim:
            parts: Any = value if isinstance(value, tuple | list) and len(value) == 3 else (None,) * 3
            (value, offsets, longest), rank = parts, rank - 1
            if (
                not isinstance(offsets, SymTensor)
                or offsets.ndim != 1
                or offsets.is_floating_point()
                or not is_integer(longest)
            ):
                raise RefusedError(f"{name} is jagged: pass a nested tensor, or (values, offsets, greatest length)")
            host.require(
                (offsets.shape[0] > 0) & (longest >= 0), f"{name} needs an offset, and a length that is not negative"
            )
            self.offsets[name] = offsets.contiguous()
        if not isinstance(value, SymTensor) or value.ndim != rank:
            found = f"{value.ndim}-D" if isinstance(value, SymTensor) else f"a {value.__class__.__name__}"
            raise RefusedError(f"{name} must be a {rank}-D tensor, but is {found}")
        shape, strides = list(value.shape), list(value.stride())
        if dim := declared.jagged_dim:
            self.values[variables_in(argument.rows)[0]], shape[dim - 1] = shape[dim - 1], longest
            shape, strides = [self.offsets[name].shape[0] - 1, *shape], [0, *strides]
        self.tensors[name], self.shapes[name] = value, tuple(shape)
        self.values.update((variables_in(argument.stride(dim))[0], stride) for dim, stride in enumerate(strides))

    def _read_meta_tensor(self, argument: Argument, dtype: str, shape: layouts.Shape) -> None:
        """Records a tensor that has no memory. The kernel is given one element, for the type of its pointer."""
        if len(shape) != argument.rank:
            raise RefusedError(f"{argument.name} must be a {argument.rank}-D tensor, but is {len(shape)}-D")
        self.meta_tensors.add(argument.name)
        self.tensors[argument.name], self.shapes[argument.name] = host.empty((1,), dtype), tuple(shape)
        self.values.update((variables_in(argument.stride(dim))[0], 0) for dim in range(argument.rank))

    def bind_sizes(self, arguments: Sequence[Argument], keywords: Mapping[Variable, Any]) -> None:
        """Gives symbols their values, from keywords and then from shapes, and checks every declared size."""

        def bind(variable: Variable, value: Size) -> None:
            self.values[variable] = specialize(value) if variable.constexpr else value

        for variable, value in keywords.items():
            if value is not None:
                if not is_integer(value) or ((variable.lower or 0) >= 0 and value < 0):
                    raise RefusedError(f"{variable.name} must be an int that is not negative, not {value!r}")
                bind(variable, value * 1)
        sizes = [
            (a.name, *pair)
            for a in arguments
            for pair in enumerate(zip(a.declared.shape, self.shapes.get(a.name, ()), strict=True))
        ]
        for _, _, (declared, size) in sizes:
            if isinstance(atom := atom_of(declared), Variable) and atom not in self.values and atom.role != "meta":
                bind(atom, size)
        for name, dim, (declared, size) in sizes:
            if unknown := [variable.name for variable in variables_in(declared) if variable not in self.values]:
                raise RefusedError(f"the shape of {name} uses {unknown[0]}, which no argument gives")
            if size != self(declared):
                wanted = f"{declared}, which is {self(declared)}" if variables_in(declared) else declared
                raise RefusedError(f"{name}.shape[{dim}] is {size} but must be {wanted} ({self.describe()})")
