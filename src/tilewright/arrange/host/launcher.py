"""A kernel's host code: checks its arguments, decides what the printed kernel may assume, and launches it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from ...errors import CompileError, RefusedError
from ...trace import host, layouts
from ...trace.launches import Typed
from ...trace.numbers import guard, is_integer, is_number, is_symbolic, specialize
from ...trace.tensor import SymTensor
from ..codegen.descriptors import Box, boxes_of
from ..codegen.indexing import Slot
from ..codegen.printer import Printed, Variant, print_kernel
from ..codegen.schedule import Schedule
from ..frontend.algebra import (
    OPERATIONS,
    Atom,
    Call,
    Expr,
    Variable,
    atom_of,
    evaluate,
    is_constexpr,
    padded,
    product,
    variables_in,
)
from ..frontend.combiners import define
from ..frontend.ir import Body
from ..frontend.parameters import Argument, Parameter, expressions_of
from .search_space import Choices, Options, is_hopper_or_later

_NARROW_INDEX = 2**31 - 2**21  # leaves room to round an index up to a whole tile
_LARGEST_BOX = 256


class _Call:
    """The values of one call's symbols."""

    def __init__(self) -> None:
        self.values: dict[Atom, Any] = {}
        self.tensors: dict[str, Any] = {}  # by argument; for a jagged one, its values
        self.offsets: dict[str, SymTensor] = {}
        self.shapes: dict[str, tuple[Any, ...]] = {}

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


class Launcher:
    def __init__(
        self, name: str, arguments: Sequence[Argument], parameters: Sequence[Parameter], body: Body, options: Options
    ) -> None:
        self.name, self.arguments = name, arguments
        self._schedule = schedule = Schedule(parameters, body)
        self._boxes = boxes_of(schedule)
        mentioned = [*(expr for parameter in parameters for expr in expressions_of(parameter)), *body.symbols]
        variables = sorted(variables_in(*mentioned), key=lambda variable: variable.name)
        self.keywords = [variable for variable in variables if variable.role == "given"]
        self._choices = Choices([v for v in variables if v.role == "meta"], schedule, options, bool(self._boxes))
        self._slacks, self._reaches, self._mergeable = schedule.slacks(), schedule.reaches(), schedule.mergeable()
        self.written = {use.access.argument.name for use in body.uses if use.writes}
        self._racing = next(schedule.racing_stores(), None)
        self._kernels: dict[Variant, tuple[Any, Printed]] = {}
        scalars = frozenset(
            a.name for a in arguments if not a.rank and a.name not in self.written and a not in body.pointers
        )
        self.general = self._print(Variant(by_value=scalars))
        self._identity = (
            self.general.text,
            self.general.scope,
            repr((arguments, schedule.agreements, options, variables)),
        )

    def _identified_by(self) -> object:
        return self._identity

    def _print(self, variant: Variant) -> Printed:
        try:
            return print_kernel(self.name, self._schedule, self._boxes, variant)
        except TypeError as error:
            raise CompileError(f"{self.name}: {error}") from None

    def _kernel(self, variant: Variant) -> tuple[Any, Printed]:
        if variant not in self._kernels:
            printed = self._print(variant)
            kernel = define(printed.text, printed.scope)
            kernel.fn.origins, kernel.fn.waits_first = printed.origins, variant.dependent
            self._kernels[variant] = kernel, printed
        return self._kernels[variant]

    # ---- Arguments

    def _read(self, call: _Call, argument: Argument, value: Any) -> None:
        name, declared = argument.name, argument.declared
        if declared.constexpr or (not argument.rank and is_number(value)):
            if isinstance(value, SymTensor):
                raise RefusedError(f"{name} is a constant of the kernel, so it cannot be a tensor on the device")
            if name in self.written:
                raise RefusedError(f"{name} is written to, so it must be a 0-D tensor and not a number")
            call.tensors[name] = value if declared.value is None else declared.value
            return
        rank = argument.rank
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
            call.offsets[name] = offsets.contiguous()
        if not isinstance(value, SymTensor) or value.ndim != rank:
            found = f"{value.ndim}-D" if isinstance(value, SymTensor) else f"a {value.__class__.__name__}"
            raise RefusedError(f"{name} must be a {rank}-D tensor, but is {found}")
        if declared.dtype and value.element is not declared.dtype:
            raise RefusedError(f"{name} is declared {declared.dtype}, but is {value.element}")
        shape, strides = list(value.shape), list(value.stride())
        if dim := declared.jagged_dim:
            call.values[variables_in(argument.rows)[0]], shape[dim - 1] = shape[dim - 1], longest
            shape, strides = [call.offsets[name].shape[0] - 1, *shape], [0, *strides]
        call.tensors[name], call.shapes[name] = value, tuple(shape)
        call.values.update((variables_in(argument.stride(dim))[0], stride) for dim, stride in enumerate(strides))

    def _bind_sizes(self, call: _Call, keywords: Mapping[str, Any]) -> None:
        def bind(variable: Variable, value: Any) -> None:
            call.values[variable] = specialize(value) if variable.constexpr else value

        for variable in self.keywords:
            if (value := keywords[variable.name]) is not None:
                if not is_integer(value) or ((variable.lower or 0) >= 0 and value < 0):
                    raise RefusedError(f"{variable.name} must be an int that is not negative, not {value!r}")
                bind(variable, value * 1)
        sizes = [
            (a.name, *pair)
            for a in self.arguments
            for pair in enumerate(zip(a.declared.shape, call.shapes.get(a.name, ()), strict=True))
        ]
        for _, _, (declared, size) in sizes:
            if isinstance(atom := atom_of(declared), Variable) and atom not in call.values and atom.role != "meta":
                bind(atom, size)
        for name, dim, (declared, size) in sizes:
            if unknown := [variable.name for variable in variables_in(declared) if variable not in call.values]:
                raise RefusedError(f"the shape of {name} uses {unknown[0]}, which no argument gives")
            if size != call(declared):
                wanted = f"{declared}, which is {call(declared)}" if variables_in(declared) else declared
                raise RefusedError(f"{name}.shape[{dim}] is {size} but must be {wanted} ({call.describe()})")

    # ---- What the kernel may assume

    def _proven(self, call: _Call) -> frozenset[Expr]:
        proven: set[Expr] = set()
        for group in self._slacks:
            tests = {slack: call(slack) >= 0 for slack in group}
            proven.update(slack for slack, test in tests.items() if test is True)
            open_tests = {slack: test for slack, test in tests.items() if is_symbolic(test)}
            if guard(layouts.all_of(open_tests.values()), "the tiles divide the tensors evenly"):
                proven.update(open_tests)
        return frozenset(proven)

    def _is_wide(self, call: _Call) -> bool:
        fits = [call(reach) < _NARROW_INDEX for reach in self._reaches]
        for tensor in call.tensors.values():
            if isinstance(tensor, SymTensor):
                fits.append(
                    sum((size - 1) * abs(step) for size, step in zip(tensor.shape, tensor.stride(), strict=True))
                    < 2**31
                )
        return not guard(layouts.all_of(fits), "offsets fit in 32 bits")

    @staticmethod
    def _order(call: _Call, tensor: SymTensor, box: Box) -> tuple[int, ...] | None:
        """The order of dimensions in which a descriptor can describe the tensor, if there is one."""
        sizes, itemsize = [call(size) for size in box.sizes], tensor.element.itemsize
        along = [dim for dim, axis in enumerate(box.axes) if axis is not None]
        for last in reversed(along) if max(sizes) <= _LARGEST_BOX and tensor.element != "bool" else ():
            others = [dim for dim in range(tensor.ndim) if dim != last]
            rules = [
                tensor.stride(last) == 1,
                tensor.data_ptr() % 16 == 0,
                sizes[last] * itemsize >= 16,
                tensor.numel() > 0,
            ]
            rules += [(tensor.stride(dim) > 0) & (tensor.stride(dim) * itemsize % 16 == 0) for dim in others]
            rules += [tensor.shape[last] * itemsize % 16 == 0] * box.stored
            if guard(layouts.all_of(rules), f"a descriptor can describe {tensor.memory.name}"):
                return (*sorted(others, key=along.__contains__), last)
        return None

    def _variant(self, call: _Call, schedule: str) -> Variant:
        def names(arguments: Iterable[Argument]) -> frozenset[str]:
            return frozenset(argument.name for argument in arguments)

        tensors = [argument for argument in self.arguments if isinstance(call.tensors[argument.name], SymTensor)]
        wide, proven = self._is_wide(call), self._proven(call)
        descriptors = []
        for parameter, box in self._boxes.items() if schedule != "pointers" and not wide else ():
            if box.slacks <= proven and (order := self._order(call, call.tensors[parameter.argument.name], box)):
                descriptors.append((parameter, order))
        return Variant(
            wide,
            proven,
            names(self.arguments) - names(tensors),
            names(a for a in tensors if a in self._mergeable and call.tensors[a.name].is_contiguous()),
            names(a for a in tensors if a.name in self.written and call.tensors[a.name].element == "bool"),
            tuple(descriptors),
            schedule == "persistent" and not wide and bool(self._schedule.grid),
            is_hopper_or_later(host.target()),
        )

    def _passed(self, call: _Call, slot: Slot, variant: Variant) -> Any:
        key: Any = slot.of
        if slot.kind == "descriptor":
            tensor, order, box = call.tensors[key.argument.name], dict(variant.descriptors)[key], self._boxes[key]
            shape, strides = [tensor.shape[dim] for dim in order], [tensor.stride(dim) for dim in order]
            return TensorDescriptor(tensor, shape, strides, [call(box.sizes[dim]) for dim in order])
        if slot.kind in ("number", "constant"):
            return specialize(call(key)) if is_constexpr(key) else call(key)
        dtype = next(argument.declared.dtype for argument in self.arguments if argument.name == key)
        if slot.kind == "scalar":
            return Typed(call.tensors[key], dtype.triton if dtype else "")
        return (call.offsets if slot.kind == "offsets" else call.tensors)[key]

    def launch(self, values: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        try:
            self._launch(values, keywords)
        except RefusedError as error:
            raise RefusedError(f"{self.name}: {error}") from None

    def _launch(self, values: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        call = _Call()
        for argument, value in zip(self.arguments, values, strict=True):
            self._read(call, argument, value)
        self._bind_sizes(call, keywords)
        if missing := [variable.name for variable in self.keywords if variable not in call.values]:
            raise RefusedError(f"pass {missing[0]} by keyword")

        def check(agreements: Iterable[Any]) -> None:
            for agreement in agreements:
                left, right = call(agreement.left), call(agreement.right)
                if left != right and not (agreement.broadcasts and left == 1):
                    raise RefusedError(f"{agreement.between} do not match: {left} against {right} ({call.describe()})")

        # What is wrong under every choice is refused before anything is tuned.
        tuned = [a for a in self._schedule.agreements if any(v.role == "meta" for v in variables_in(a.left, a.right))]
        check(agreement for agreement in self._schedule.agreements if agreement not in tuned)
        taken = self._choices.take(host.target())
        call.values.update((key, value) for key, value in taken.items() if isinstance(key, Variable))
        check(tuned)

        programs = product(map(call, self._schedule.grid))
        if programs == 0:
            return
        if self._racing and programs > 1:
            target = (self._racing.access.parameter or self._racing.access.argument).name
            raise RefusedError(
                f"every program would store to the same elements of {target}. "
                f"Use {target}.atomic_add() or its kin, or give each program its own tile.\n  {self._racing.origin}"
            )
        variant = self._variant(call, taken.get("schedule", "pointers"))
        kernel, printed = self._kernel(variant)
        grid = host.min(programs, host.multiprocessors()) if variant.persistent else programs
        options = {name: taken[name] for name in ("num_warps", "num_stages") if name in taken}
        options |= {"launch_pdl": True} if variant.dependent else {}
        kernel[(grid,)](*(self._passed(call, slot, variant) for slot in printed.slots), **options)
