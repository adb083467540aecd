"""The host code of a kernel, which is traced like a user's own.

It checks the arguments, lets the tuner choose, finds by guards what the kernel may assume, and launches the variant
that is printed for that.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from ...backends.triton_compat.generated import jit_from_text
from ...errors import CompileError, RefusedError
from ...trace import host, layouts
from ...trace.launches import Typed
from ...trace.numbers import expr_of, guard, is_symbolic, specialize
from ...trace.recorder import current
from ...trace.tensor import SymTensor
from ..codegen.descriptors import Box, boxes_of
from ..codegen.indexing import KernelParameter
from ..codegen.printer import PrintedKernel, Variant, print_kernel
from ..codegen.schedule import Agreement, Schedule
from ..frontend.algebra import (
    Expr,
    Variable,
    atom_of,
    is_constexpr,
    product,
    variables_in,
)
from ..frontend.ir import Body
from ..frontend.parameters import Argument, Parameter, expressions_of
from .arguments import CallValues
from .search_space import Footprint, Options, SearchSpace

_MAX_32_BIT_INDEX = 2**31 - 2**21  # leaves room to round an index up to a whole tile
_LARGEST_BOX = 256  # the longest side that TMA moves
_MAX_VARIANTS = 64  # of one kernel that are kept; any other is printed again


def _unneeded(arguments: Sequence[Argument], parameters: Sequence[Parameter], needed: Sequence[Variable]) -> set[str]:
    """Returns the names of the sources that the arrangement drops, and whose sizes the kernel does not need either."""
    kept = {parameter.argument for parameter in parameters}
    missing = set(needed) - set(variables_in(*(size for argument in kept for size in argument.declared.shape)))
    return {a.name for a in arguments if a not in kept and missing.isdisjoint(variables_in(*a.declared.shape))}


def _tile_shapes(parameters: Sequence[Parameter]) -> tuple[tuple[str, str], ...]:
    """Returns each distinct shape of tile with the first parameter that has it, as in ("a", "128x64"), to be shown."""
    shapes = ((p.name, p.map.shapes[-1]) for p in parameters if len(p.map.shapes) > 1)
    owners: dict[str, str] = {}
    for name, shape in shapes:
        if shape and all(map(is_constexpr, shape)):
            owners.setdefault("x".join(map(str, shape)), name)
    return tuple((name, text) for text, name in owners.items())


class Launcher:
    """Launches one body. `general` is its text with no assumptions, which `kernel.source` shows."""

    def __init__(
        self, name: str, arguments: Sequence[Argument], parameters: Sequence[Parameter], body: Body, options: Options
    ) -> None:
        self.name, self.arguments = name, arguments
        self._schedule = schedule = Schedule(parameters, body)
        self._boxes = boxes_of(schedule)
        mentioned = [*(expr for parameter in parameters for expr in expressions_of(parameter)), *body.symbols]
        variables = sorted(variables_in(*mentioned), key=lambda variable: variable.name)
        self.keywords = [variable for variable in variables if variable.role == "given"]
        self._search_space = SearchSpace(
            [v for v in variables if v.role == "meta"], schedule, options, bool(self._boxes)
        )
        self._slacks, self._greatest_indices, self._mergeable = (
            schedule.slacks(),
            schedule.greatest_indices(),
            schedule.mergeable(),
        )
        in_loops, _, stops = self._slacks
        self._costly_slacks = {*in_loops, *stops} if schedule.has_dot else set()
        self._costly_slacks.update(*(box.slacks for box in self._boxes.values()))
        self.written = {use.access.argument.name for use in body.uses if use.writes}
        self.parameter_order, self._tiles = schedule.order, _tile_shapes(parameters)
        self.unneeded = _unneeded(arguments, parameters, variables)
        # The arguments that a call may leave untouched, for which a meta tensor will do.
        touched = (use for use in body.uses if body.static_branches.isdisjoint(use.inside))
        self.optional = {a.name for a in arguments} - {u.access.argument.name for u in touched if u.moves_data}
        self._racing = next(schedule.racing_stores(), None)
        self._kernel = functools.lru_cache(maxsize=_MAX_VARIANTS)(self._define)
        scalars = frozenset(
            a.name for a in arguments if not a.rank and a.name not in self.written and a not in body.pointers
        )
        self.general = self._print(Variant(by_value=scalars))
        # Users' tuning results are stored under this.
        self._identity = (
            self.general.text,
            self.general.scope,
            repr((arguments, schedule.agreements, options, variables)),
        )

    def _identified_by(self) -> object:
        return self._identity

    def _print(self, variant: Variant) -> PrintedKernel:
        try:
            return print_kernel(self.name, self._schedule, self._boxes, variant)
        except TypeError as error:
            raise CompileError(f"{self.name}: {error}") from None

    def _define(self, variant: Variant) -> tuple[triton.JITFunction, PrintedKernel]:
        printed = self._print(variant)
        notes = {"origins": printed.origins, "waits_first": variant.dependent, "tiles": self._tiles}
        return jit_from_text(printed.text, printed.scope, **notes), printed

    def _is_spare(self, call: CallValues, agreement: Agreement) -> bool:
        """Whether the right side is too long only along a dimension that is broadcast and never written.

        Every index along it reads the same elements, as in an attention mask that is expanded over the heads.
        """
        size = atom_of(agreement.right)
        if not isinstance(size, Variable) or agreement.broadcasts or self._schedule.stands_in_for_another(size):
            return False
        owners = [(a, dim) for a in self.arguments for dim, n in enumerate(a.declared.shape) if n == agreement.right]
        return (
            bool(owners)
            and all(a.name in call.shapes and a.name not in self.written for a, _ in owners)
            and all(call(argument.stride(dim)) == 0 for argument, dim in owners)
            and bool(call(agreement.right) > call(agreement.left))
        )

    # ---- What the kernel may assume

    def _proven(self, call: CallValues) -> frozenset[Expr]:
        """Returns the slacks that are not negative in this call, whose mask terms can be dropped."""

        def is_asked(slack: Expr, test: Any) -> bool:
            """A mask that costs a GPU next to nothing is worth no second binary in `prepare`."""
            return host.traits().is_cpu or slack in self._costly_slacks or current().oracle.is_single(expr_of(test))

        proven: set[Expr] = set()
        for group in self._slacks:
            tests = {slack: call(slack) >= 0 for slack in group}
            proven.update(slack for slack, test in tests.items() if test is True)
            open_tests = {slack: test for slack, test in tests.items() if is_symbolic(test) and is_asked(slack, test)}
            if guard(layouts.all_of(open_tests.values()), "the tiles divide the tensors evenly"):
                proven.update(open_tests)
        return frozenset(proven)

    def _is_wide(self, call: CallValues) -> bool:
        """Whether an index or an offset may need more than 32 bits."""
        fits = [call(reach) < _MAX_32_BIT_INDEX for reach in self._greatest_indices]
        for tensor in call.tensors.values():
            if isinstance(tensor, SymTensor):
                fits.append(
                    sum((size - 1) * abs(step) for size, step in zip(tensor.shape, tensor.stride(), strict=True))
                    < 2**31
                )
        return not guard(layouts.all_of(fits), "offsets fit in 32 bits")

    @staticmethod
    def _order(call: CallValues, tensor: SymTensor, box: Box) -> tuple[int, ...] | None:
        """Returns the order of dimensions in which a descriptor can describe the tensor, if there is one."""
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

    def _variant(self, call: CallValues, schedule: str) -> Variant:
        def names(arguments: Iterable[Argument]) -> frozenset[str]:
            return frozenset(argument.name for argument in arguments)

        tensors = [argument for argument in self.arguments if isinstance(call.tensors.get(argument.name), SymTensor)]
        wide, proven = self._is_wide(call), self._proven(call)
        descriptors = []
        for parameter, box in self._boxes.items() if schedule != "pointers" and not wide else ():
            has_memory = parameter.argument.name not in call.meta_tensors
            if (
                has_memory
                and box.slacks <= proven
                and (order := self._order(call, call.tensors[parameter.argument.name], box))
            ):
                descriptors.append((parameter, order))
        return Variant(
            wide,
            proven,
            names(self.arguments) - names(tensors),
            names(a for a in tensors if a in self._mergeable and call.tensors[a.name].is_contiguous()),
            names(a for a in tensors if a.name in self.written and call.tensors[a.name].element == "bool"),
            tuple(descriptors),
            schedule == "persistent" and not wide and bool(self._schedule.grid),
            frozenset(call.meta_tensors),
            host.traits().dependent_launch,
        )

    def _passed(self, call: CallValues, slot: KernelParameter, variant: Variant) -> object:
        """Returns the value for one parameter of the printed kernel."""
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

    def launch(self, values: Sequence[object], keywords: Mapping[str, object]) -> None:
        """Launches the kernel with a value for each argument, and for each symbol in `keywords`."""
        try:
            self._launch(values, keywords)
        except RefusedError as error:
            raise RefusedError(f"{self.name}: {error}") from None

    def _launch(self, values: Sequence[object], keywords: Mapping[str, object]) -> None:
        call = CallValues()
        for argument, value in zip(self.arguments, values, strict=True):
            if value is not None or argument.name not in self.unneeded:
                call.read(argument, value, argument.name in self.written)
        given = [argument for argument in self.arguments if argument.name in call.tensors]
        call.bind_sizes(given, {variable: keywords[variable.name] for variable in self.keywords})
        if missing := [variable.name for variable in self.keywords if variable not in call.values]:
            raise RefusedError(f"pass {missing[0]} by keyword")

        def check(agreements: Iterable[Agreement]) -> None:
            for agreement in agreements:
                left, right = call(agreement.left), call(agreement.right)
                if left != right and not (agreement.broadcasts and left == 1) and not self._is_spare(call, agreement):
                    raise RefusedError(f"{agreement.between} do not match: {left} against {right} ({call.describe()})")

        # What is wrong under every choice is refused before anything is tuned.
        tuned = [a for a in self._schedule.agreements if any(v.role == "meta" for v in variables_in(a.left, a.right))]
        check(agreement for agreement in self._schedule.agreements if agreement not in tuned)
        config = self._search_space.choose(Footprint(self._schedule, host.traits(), call, call.itemsize))
        call.values.update(config.block_sizes.items())
        check(tuned)

        programs = product(map(call, self._schedule.grid))
        for parameter, count in self._schedule.side_tiles.items():
            if call(count) > programs:
                raise RefusedError(f"{parameter.name} has {call(count)} tiles, but there are only {programs} programs")
        if programs == 0:
            return
        if self._racing and programs > 1:
            target = (self._racing.access.parameter or self._racing.access.argument).name
            raise RefusedError(
                f"every program would store to the same elements of {target}. "
                f"Use {target}.atomic_add() or its kin, or give each program its own tile.\n  {self._racing.origin}"
            )
        variant = self._variant(call, config.schedule)
        kernel, printed = self._kernel(variant)
        grid = host.min(programs, host.multiprocessors()) if variant.persistent else programs
        options = config.launch_options | ({"launch_pdl": True} if variant.dependent else {})
        kernel[(grid,)](*(self._passed(call, slot, variant) for slot in printed.slots), **options)
