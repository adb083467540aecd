"""Carries arguments into a nested function that is traced on its own, and its results back out.

`Packer` splits values into a pattern and a list of expressions. The pattern holds what is fixed: structure, dtypes,
constants, and which tensors share memory. `Unpacker` builds equal values in another trace, with a register for each
expression. Calls with equal patterns can share one tree.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ..plan.dtypes import DataType, find_dtype
from ..plan.expr import ZERO, Expr, Input, leaf
from .numbers import SymFloat, SymInt, expr_of, is_number, is_symbolic, specialize
from .oracle import MustInline
from .tensor import SymTensor
from .tracer import Tracer
from .views import Memory

_TENSOR_FIELDS = frozenset(("memory", "element", "sizes", "steps", "offset", "whole", "tracks_gradients"))


@dataclass(frozen=True, slots=True)
class _Static:
    kind: type
    text: str  # tells 0.0 from -0.0
    value: Any = field(repr=False)


@dataclass(frozen=True, slots=True)
class _Number:
    position: int  # in the list of expressions
    kind: type
    natural: bool


@dataclass(frozen=True, slots=True)
class _Tensor:
    memory: int
    dtype: DataType
    sizes: tuple[Pattern, ...]
    strides: tuple[Pattern, ...]
    offset: Pattern
    whole: bool
    tracks_gradients: bool
    # The first tensor of a memory describes it: an argument's has an address, and a result's may view a buffer.
    address: Pattern | None = None
    own: bool = False
    frozen: bool = False
    buffer: _Tensor | None = None


@dataclass(frozen=True, slots=True)
class _Repeat:
    position: int  # among the tensors, which count the arguments first


@dataclass(frozen=True, slots=True)
class _Container:
    kind: type
    items: tuple[Pattern, ...]  # a dict's keys and values in turn


Pattern = _Static | _Number | _Tensor | _Repeat | _Container


def form_id(pattern: Pattern) -> int:
    """Returns the edge that a caller's tree has for results with this pattern."""
    return int.from_bytes(hashlib.blake2b(repr(pattern).encode(), digest_size=7).digest(), "little")


def _items(value: Any) -> list[Any] | None:
    if type(value) is dict:
        return [part for pair in value.items() for part in pair]
    is_named_tuple = issubclass(type(value), tuple) and hasattr(value, "_make") and not hasattr(value, "__dict__")
    return list(value) if type(value) in (tuple, list) or is_named_tuple else None


class Packer:
    """Packs arguments, or with `buffers` the results of a function that was `given` some.

    An argument's constants are part of the pattern, so that the function is specialized on them as if it were inlined.
    A result's sizes never are: that the function has pinned one on some path is nothing to its caller.
    """

    def __init__(
        self, tracer: Tracer, given: Unpacker | None = None, buffers: Mapping[int, SymTensor] | None = None
    ) -> None:
        self.exprs: list[Expr] = []
        self.tensors: list[SymTensor] = list(given.tensors) if given else []
        self.memories: list[Memory] = list(given.memories) if given else []
        self.addresses: set[int] = set()  # the positions of addresses among the expressions
        self.offsets: dict[int, Memory] = {}  # those of offsets, each with the memory that it is into
        self._tracer, self._buffers = tracer, buffers
        self._numbers: dict[tuple[Expr, type], _Number] = {}
        self._tensor_positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        self._memory_positions = {memory: position for position, memory in enumerate(self.memories)}

    def _register(self, value: Any, natural: bool = False) -> _Number:
        self.exprs.append(expr_of(value))
        return _Number(len(self.exprs) - 1, type(value) if is_symbolic(value) else SymInt, natural)

    def _number(self, value: Any, natural: bool = False) -> Pattern:
        if self._buffers is not None:
            return self._register(value, natural)
        if not is_symbolic(value) or (expr := expr_of(value)).op == "constant":
            return self._static(specialize(value))
        if (expr, type(value)) not in self._numbers:
            self._numbers[expr, type(value)] = self._register(value, natural)
        return self._numbers[expr, type(value)]

    @staticmethod
    def _static(value: Any) -> _Static:
        plain = value is None or value is ... or is_number(value) or isinstance(value, str | Enum)
        if not (plain or find_dtype(value)):
            raise MustInline
        return _Static(type(value), repr(value), value)

    def _tensor(self, tensor: SymTensor) -> _Tensor:
        memory, about = tensor.memory, dict[str, Any]()
        if memory not in self._memory_positions:
            base = self._buffers[memory.index] if self._buffers else tensor
            self._memory_positions[memory] = len(self.memories)
            self.memories.append(memory)
            if base is not tensor:
                about["buffer"] = self._tensor(base)
            elif memory.address is not None:
                self.addresses.add(len(self.exprs))
                address = self._register(memory.address)
                about = {"address": address, "own": memory.own, "frozen": memory in self._tracer.frozen}
        offset: Pattern = self._static(0)
        # An offset is no constant, or else each layer's slice of the weights would need a tree.
        if not (tensor.whole or (self._buffers is None and expr_of(tensor.offset) is ZERO)):
            self.offsets[len(self.exprs)] = memory
            offset = self._register(tensor.offset)
        self._tensor_positions[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return _Tensor(
            self._memory_positions[memory],
            tensor.element,
            tuple(self._number(size, natural=True) for size in tensor.sizes),
            tuple(map(self._number, tensor.steps)),
            offset,
            tensor.whole,
            tensor.tracks_gradients,
            **about,
        )

    def pack(self, value: Any) -> Pattern:
        if isinstance(value, SymTensor):
            if not vars(self._tracer.own(value)).keys() <= _TENSOR_FIELDS:  # host code has set an attribute
                raise MustInline
            known = self._tensor_positions.get(id(value))
            return self._tensor(value) if known is None else _Repeat(known)
        if is_symbolic(value):
            return self._number(value)
        items = _items(value)
        return self._static(value) if items is None else _Container(type(value), tuple(map(self.pack, items)))


class Unpacker:
    """Builds values in a trace, from registers that start at `first`.

    With `given`, they are the results of a call with those arguments, and their new memories are buffers.
    """

    def __init__(self, tracer: Tracer, first: int, given: Packer | None = None) -> None:
        self.tensors: list[SymTensor] = list(given.tensors) if given else []
        self.memories: list[Memory] = list(given.memories) if given else []
        self.leaves: dict[int, Expr] = {}  # by position
        self._tracer, self._first, self._given = tracer, first, given
        self._containers: list[tuple[object, list[Any]]] = []

    def _tensor(self, pattern: _Tensor, name: str) -> SymTensor:
        tracer = self._tracer
        if pattern.buffer:
            self._tensor(pattern.buffer, name)
        sizes = tuple(self.unpack(size, f"{name}.shape[{dim}]") for dim, size in enumerate(pattern.sizes))
        strides = tuple(self.unpack(step, f"{name}.stride({dim})") for dim, step in enumerate(pattern.strides))
        is_new = pattern.memory == len(self.memories)
        if is_new and self._given:
            tensor = tracer.allocate(sizes, pattern.dtype, strides)
            self.memories.append(tensor.memory)
        else:
            if is_new:
                address = self.unpack(pattern.address, f"{name}.data_ptr()") if pattern.address else None
                self.memories.append(Memory(pattern.memory, name, tracer, address, pattern.own))
                tracer.addresses.append(ZERO if address is None else address._expr)
                tracer.frozen.update(self.memories[-1:] * pattern.frozen)
            offset = self.unpack(pattern.offset, f"the offset of {name}")
            memory = self.memories[pattern.memory]
            tensor = tracer.tensor_type(memory, pattern.dtype, sizes, strides, offset, pattern.whole)
            tensor.tracks_gradients = pattern.tracks_gradients
            tracer.tensors += [tensor] * is_new
        self.tensors.append(tensor)
        return tensor

    def unpack(self, pattern: Pattern, name: str) -> Any:
        """`name` is how messages will call the value."""
        if isinstance(pattern, _Static):
            return pattern.value
        if isinstance(pattern, _Number):
            if pattern.position not in self.leaves:
                register = Input(self._first + pattern.position, name, pattern.kind is SymFloat, pattern.natural)
                self.leaves[pattern.position] = leaf(register)
            return pattern.kind(self.leaves[pattern.position], self._tracer)
        if isinstance(pattern, _Repeat):
            return self.tensors[pattern.position]
        if isinstance(pattern, _Tensor):
            return self._tensor(pattern, name)
        items: list[Any] = []
        for at, item in enumerate(pattern.items):
            items.append(self.unpack(item, f"{name}[{items[-1] if pattern.kind is dict and at % 2 else at!r}]"))
        make: Any = getattr(pattern.kind, "_make", pattern.kind)
        made = make(zip(items[::2], items[1::2], strict=True) if pattern.kind is dict else items)
        self._containers.append((made, items))
        return made

    def check_unchanged(self) -> None:
        """Raises `MustInline` if the function has changed a list, dict or tensor that it was given a copy of."""
        same = (_are_identical(_items(made) or [], items) for made, items in self._containers)
        if not (all(same) and all(vars(tensor).keys() <= _TENSOR_FIELDS for tensor in self.tensors)):
            raise MustInline


def _are_identical(these: Sequence[object], those: Iterable[object]) -> bool:
    return list(map(id, these)) == list(map(id, those))
