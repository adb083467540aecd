"""Turns `kernel[grid](...)` into a source to compile and the operands to launch it with.

Arguments are typed and specialized as Triton would. Start at `read_launch`; `lower.py` compiles what it returns.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from triton import JITFunction

from ..backends.registry import backend_named
from ..backends.source import Constant, Descriptor, KernelSource, Scalar, rebuild
from ..backends.triton_compat import kernels
from ..plan.binary import Property
from ..plan.dtypes import int64
from ..plan.expr import ONE, Expr, constant, signed
from ..plan.tree import Operand
from . import numbers
from .numbers import SymBool, SymUnsigned, expr_of, is_integer, is_number, is_symbolic, specialize
from .recorder import current, origin, untraceable
from .tensor import SymTensor

_ALL_PROPERTIES = Property.MULTIPLE_OF_16 | Property.ONE | Property.FITS_32_BITS


@dataclass(frozen=True, slots=True)
class Typed:
    """A kernel argument with an explicit type, such as "fp64", or "" to let Triton pick one.

    The kernel is not specialized on its value, except on whether an int fits 32 bits.
    """

    value: numbers.Scalar
    type: str


@dataclass(frozen=True, slots=True)
class Request:
    """A launch that is not compiled yet. Its operands number memories as `Memory.index` does."""

    source: KernelSource
    grid: tuple[Expr, ...]
    operands: tuple[Operand, ...]
    origin: str
    # The sizes and strides of the tensors that it is given as pointers. Those of int64 count only if it has no others:
    # they are indices, which gain nothing from vector loads.
    dims: tuple[tuple[Expr, Expr], ...]
    label: str


class _ArgumentReader:
    """Reads one launch's arguments, and collects in `operands` what the runtime must pass.

    Throughout, `watched` holds the properties of a value that the kernel may be specialized on.
    """

    def __init__(self, kernel: JITFunction) -> None:
        self.kernel = kernel
        self.operands: list[Operand] = []
        self.dims: list[tuple[Expr, Expr]] = []
        self.index_dims: list[tuple[Expr, Expr]] = []

    def _add(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def _pointer(self, tensor: object, watched: Property) -> int:
        view = current().own(tensor)
        return self._add(Operand("pointer", expr_of(view.offset), watched, view.memory.index))

    def parameter(self, parameter: kernels.KernelParameter, value: object) -> Any:
        if parameter.is_constexpr:
            return self._constant(value)
        watched = backend_named(current().target.backend).specializes
        if parameter.do_not_specialize:
            watched &= Property.FITS_32_BITS
        if parameter.do_not_specialize_on_alignment:
            watched &= ~Property.MULTIPLE_OF_16 & _ALL_PROPERTIES
        return self._argument(parameter.name, value, parameter.annotation_type, watched, parameter.is_const)

    def _constant(self, value: object) -> Constant:
        if isinstance(value, SymTensor):
            raise untraceable(f"{self.kernel.__name__} is given a tensor as a constexpr", "Remove that annotation.")
        return Constant(kernels.constant(self.kernel, value, specialize))

    def _argument(self, name: str, value: Any, declared: str, watched: Property, const: bool) -> Any:
        if isinstance(value, Typed):
            return self._number(name, value.value, value.type, watched & Property.FITS_32_BITS)
        if is_number(value):
            return self._number(name, value, declared, watched)
        if isinstance(value, tuple):
            items = [self._argument(f"{name}[{i}]", item, "", watched, const) for i, item in enumerate(value)]
            return rebuild(value, items)
        if kernels.descriptor_class(value):
            return self._descriptor(name, value)
        if kernels.is_reinterpreted(value):
            value = current().own(value.base).view(value.dtype)
        if isinstance(value, SymTensor) or hasattr(value, "__dlpack__") or hasattr(value, "data_ptr"):
            value = current().own(value)
            operand = self._pointer(value, watched & Property.MULTIPLE_OF_16)
            dims = self.index_dims if value.element is int64 else self.dims
            dims += zip(map(expr_of, value.sizes), map(expr_of, value.steps), strict=True)
            return Scalar(name, declared if "*" in declared else f"*{'k' * const}{value.element.triton}", operand)
        if value is None or isinstance(value, str) or type(value).__module__.startswith("triton."):
            return self._constant(value)
        raise untraceable(
            f"{name} of {self.kernel.__name__} is a {type(value).__name__}",
            "A kernel takes tensors, numbers, descriptors and tuples of these; annotate anything else tl.constexpr.",
        )

    def _number(self, name: str, value: numbers.Scalar, declared: str, watched: Property) -> Scalar:
        if not is_integer(value) or declared.startswith(("fp", "bf")):
            if declared and not declared.startswith(("fp", "bf")):
                raise untraceable(f"{name} of {self.kernel.__name__} is declared {declared}", "It is given a float.")
            return Scalar(name, declared or "fp32", self._add(Operand("float", expr_of(value * 1.0))))
        if declared.startswith("*"):
            raise untraceable(f"{name} of {self.kernel.__name__} is declared a pointer", "Pass the tensor itself.")
        if issubclass(type(value), bool | SymBool) or declared in ("u1", "i1"):
            return Scalar(name, declared or "u1", self._add(Operand("int", expr_of(value != 0))))
        if type(value) is SymUnsigned or (not is_symbolic(value) and 2**63 <= value < 2**64):
            if declared not in ("", "u64"):
                raise OverflowError(f"{name} of {self.kernel.__name__} is declared {declared}, and is 2**63 or more")
            bits = expr_of(value) if is_symbolic(value) else constant(signed(int(value)))
            return Scalar(name, "u64", self._add(Operand("int", bits)))
        watched &= Property.MULTIPLE_OF_16 if declared else _ALL_PROPERTIES
        return Scalar(name, declared or "int", self._add(Operand("int", expr_of(value), watched)))

    def _descriptor(self, name: str, value: Any) -> Descriptor:
        """Adds a tensor descriptor's operands: its base, shape, strides and two flags, in that order."""
        kind = kernels.descriptor_type(value, current().own(value.base).element, specialize)
        first = self._pointer(value.base, Property.NONE)
        flags = kernels.descriptor_flags(value)
        for number in (*value.shape, *value.strides, *flags):
            self._add(Operand("int", expr_of(number)))
        return Descriptor(name, kind, first, len(value.shape), *flags)


def read_launch(kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    """Returns the request for a call of `JITFunction.run` with these arguments."""
    options = dict(kwargs)
    grid = options.pop("grid")
    if options.pop("warmup", False):
        raise untraceable(f"{kernel.__name__}.warmup() asks for a compiled kernel", "Launch it; compiling comes later.")
    kernels.run_pre_run_hooks(kernel, args, options)
    parameters = kernels.parameters(kernel)
    try:
        bound, options = kernels.bind(kernel, args, options)
    except TypeError as error:
        names = ", ".join(parameter.name for parameter in parameters)
        raise untraceable(f"{kernel.__name__}: {error}", f"It takes ({names}).") from None
    if callable(grid):
        grid = grid(dict(bound))
    if isinstance(grid, tuple | list):  # Triton takes a tensor of one integer as a size, and so reads it
        grid = [size.item() if isinstance(size, SymTensor) else size for size in grid]
    if not isinstance(grid, list) or not 1 <= len(grid) <= 3 or not all(map(is_integer, grid)):
        raise untraceable(f"the grid of {kernel.__name__} is not valid", "A grid is a tuple of one to three ints.")

    reader = _ArgumentReader(kernel)
    arguments = tuple(reader.parameter(parameter, bound[parameter.name]) for parameter in parameters)
    options = {name: specialize(value) for name, value in options.items() if value is not None}
    source = KernelSource(kernel, arguments, tuple(options.items()))
    sizes = (*map(expr_of, grid), ONE, ONE)[:3]
    dims = tuple(reader.dims or reader.index_dims)
    return Request(source, sizes, tuple(reader.operands), origin(), dims, current().label)


class Launched:
    """Stands for the compiled kernel that a launch returns in Triton."""

    def __getattr__(self, name: str) -> Any:
        raise untraceable(f"a launch has no .{name} here", "Kernels are compiled after tracing; see explain().")
