"""Prints a scheduled body as the text of a Triton kernel. Start at `print_kernel`."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...backends.prefetch import prefetch
from ..frontend.algebra import Expr, Symbol, is_natural, of, split, variables_in
from ..frontend.ir import Body, Element, Names, Placeholder, Reference, Statement, Use, placeholders_in
from ..frontend.parameters import Argument, Parameter
from ..frontend.syntax import Origin
from .descriptors import Box, corner
from .indexing import Indexer, KernelParameter, is_dynamic
from .schedule import GridAccess, Schedule

_GROUP_SIZE_M = 8  # rows of tiles that neighbouring programs share, so that their operands stay in the L2 cache
_WIDTH = 120
_DEPENDENT_LAUNCH_PROLOGUE = gdc_wait, gdc_launch_dependents


@dataclass(frozen=True)
class Variant:
    """What the host code has established about a call, and so what one printed kernel may assume.

    The default assumes nothing but 32-bit offsets.
    """

    wide: bool = False
    proven: frozenset[Expr] = frozenset()  # slacks that are not negative
    by_value: frozenset[str] = frozenset()  # the names of arguments; so are the next two
    contiguous: frozenset[str] = frozenset()
    booleans: frozenset[str] = frozenset()
    descriptors: tuple[tuple[Parameter, tuple[int, ...]], ...] = ()  # each with its order of dimensions
    persistent: bool = False
    meta_tensors: frozenset[str] = frozenset()  # the arguments that have a shape but no memory
    dependent: bool = False  # it is launched while the kernel before it still runs, and waits for that one itself


@dataclass(frozen=True)
class PrintedKernel:
    """A kernel's text, with its parameters in order and the globals that it needs."""

    text: str
    slots: tuple[KernelParameter, ...]
    scope: dict[str, object]
    origins: dict[int, Origin]  # by line


def _is_prefetch(statement: Statement) -> bool:
    return any(isinstance(use, Use) and use.action == "prefetch" for use in placeholders_in(statement.node))


def _count_early_statements(body: Body) -> int:
    """Returns how many statements come before a dependent launch's wait: its first prefetches and their indices."""
    if body.pointers or any(use.access.argument.declared.jagged_dim for use in body.uses):
        return 0  # any statement might read memory

    def touches_no_memory(statement: Statement) -> bool:
        moves = any(isinstance(use, Use) and use.moves_data for use in placeholders_in(statement.node))
        return not (moves or statement.body or statement.otherwise)

    harmless = itertools.takewhile(touches_no_memory, body.statements)
    return max((count for count, statement in enumerate(harmless, 1) if _is_prefetch(statement)), default=0)


class _Printer:
    def __init__(self, schedule: Schedule, boxes: Mapping[Parameter, Box], variant: Variant) -> None:
        self._schedule, self._boxes, self._variant = schedule, boxes, variant
        self.index = Indexer(Names(schedule.body.names.taken), variant.wide)
        self.scope: dict[str, object] = {"tl": tl}

    # ---- The grid

    def _may_flatten(self) -> bool:
        """Whether the persistent loop may be fused with the loops inside it.

        Triton fails to do that around a tile that a descriptor loaded ahead of the inner loop, such as attention's
        queries.
        """
        uses, boxed = self._schedule.body.uses, dict(self._variant.descriptors)
        ahead = itertools.takewhile(lambda use: not use.inside, uses)
        return not any(use.action == "load" and use.access.parameter in boxed for use in ahead)

    def prologue(self) -> tuple[list[str], bool]:
        """Returns the lines that find the program's place, and whether the first of them opens a loop."""
        index, grid = self.index, self._schedule.grid
        if not grid:
            return [], False
        flat = index.names.fresh("program")
        index.programs = (
            [flat] if len(grid) == 1 else [index.names.fresh(f"program_{axis}") for axis in range(len(grid))]
        )
        lines = [f"{flat} = tl.program_id(0){'.to(tl.int64)' * index.wide}"]
        if self._variant.persistent:
            count = " * ".join(map(index.factor, grid))
            flatten = ", flatten=True" * self._may_flatten()
            lines = [f"for {flat} in tl.range(tl.program_id(0), {count}, tl.num_programs(0){flatten}):"]
        axes, rest = list(range(len(grid))), flat
        if self._schedule.grouped_axes():
            rows, columns = map(index.factor, grid[-2:])
            place, first, height = map(index.names.fresh, ("place", "group_start", "group_rows"))
            if len(grid) > 2:
                lines.append(f"{place} = {flat} % ({rows} * {columns})")
            place = place if len(grid) > 2 else flat
            lines += [
                f"{first} = {place} // ({_GROUP_SIZE_M} * {columns}) * {_GROUP_SIZE_M}",
                f"{height} = tl.minimum({rows} - {first}, {_GROUP_SIZE_M})",
                f"{index.programs[-2]} = {first} + ({place} - {first} * {columns}) % {height}",
                f"{index.programs[-1]} = ({place} - {first} * {columns}) // {height}",
            ]
            axes, rest = axes[:-2], f"{flat} // ({rows} * {columns})"
        for axis in reversed(axes) if len(grid) > 1 else ():
            lines.append(f"{index.programs[axis]} = {rest}{f' % {index.factor(grid[axis])}' if axis else ''}")
            rest = f"{rest} // {index.factor(grid[axis])}" if axis else ""
        return lines, self._variant.persistent

    # ---- Accesses

    def _pointer(self, argument: Argument) -> str:
        if argument.name in self._variant.by_value:
            raise TypeError(f"{argument.name} is a number here, so it has no address. Pass a 0-D tensor.")
        return self.index.slot("pointer", argument.name, f"{argument.name}_ptr")

    def _terms(self, use: Use) -> list[tuple[Expr, Expr]]:
        placed = self._schedule.placed[use.access]
        merged = use.access.argument.name in self._variant.contiguous and placed.merged
        return [(placed.merged or 0, 1)] if merged else [term for term in placed.address if term[0] != 0]

    def _scaled(self, name: str, dim: int, index: Expr, stride: Expr) -> str:
        text = self.index.index(index, f"{name}_index_{dim}")
        return text if stride == 1 else f"{text} * {self.index.factor(stride)}"

    def _broadcast(self, text: str, exprs: list[Expr], placed: GridAccess) -> str:
        """Returns `text` in the tile's whole shape."""
        lanes = sum(variable.role == "lane" for variable in variables_in(*exprs))
        if not placed.shape or lanes == max(sum(size != 1 for size in placed.shape), 1):
            return text
        return f"tl.broadcast_to({text}, {self.index.shape(placed.shape)})"

    def _address(self, use: Use) -> str:
        """Returns a tile of pointers. The part that no loop changes is computed once, ahead of the loops."""
        name, terms = (use.access.parameter or use.access.argument).name, self._terms(use)
        fixed: list[tuple[int, Expr, Expr]] = []
        moving: list[tuple[int, Expr, Expr]] = []
        for dim, (index, stride) in enumerate(terms):
            later, early = split(index, lambda factors: any(is_dynamic(of(atom)) for atom in factors))
            if later != 0 and not (is_natural(later) and is_natural(early)):  # a part alone might pass 32 bits
                later, early = index, 0
            fixed += [(dim, early, stride)] * (early != 0)
            moving += [(dim, later, stride)] * (later != 0)

        def start() -> str:
            text = " + ".join([self._pointer(use.access.argument), *(self._scaled(name, *term) for term in fixed)])
            return self._broadcast(text, [index for index, _ in terms], self._schedule.placed[use.access])

        first = self.index.named((name, *fixed, self._schedule.placed[use.access].shape), f"{name}_ptrs", start)
        return " + ".join(
            [first, *(f"{self.index.factor(index)} * {self.index.factor(stride)}" for _, index, stride in moving)]
        )

    def _mask(self, use: Use) -> str:
        """Returns the mask without the terms that the host has proven. It is empty if none is left."""
        name, index = (use.access.parameter or use.access.argument).name, self.index
        tests = [test for test in self._schedule.placed[use.access].tests if test.slack not in self._variant.proven]

        def joined(parts: list[str]) -> str:
            return " & ".join(part if part.isidentifier() or len(parts) == 1 else f"({part})" for part in parts)

        def texts(dynamic: bool) -> list[str]:
            chosen = (test for test in tests if (is_dynamic(test.index) or is_dynamic(test.limit or 0)) == dynamic)
            return [
                index.index(test.index, f"{name}_index")
                + (" >= 0" if test.limit is None else f" < {index.text(test.limit)}")
                for test in chosen
            ]

        early, later = joined(texts(False)), texts(True)
        parts = [index.named(early, f"{name}_mask", lambda: early)] * bool(early) if early else []
        text = joined([*parts, *later, *(ast.unparse(self.filled(node)) for node in use.where)])
        return index.named(object(), f"{name}_mask", lambda: text, dynamic=True) if len(text) > 40 else text

    def _through_descriptor(self, use: Use, parameter: Parameter, order: tuple[int, ...]) -> str:
        placed, box, index = self._schedule.placed[use.access], self._boxes[parameter], self.index
        descriptor = index.slot("descriptor", parameter, f"{parameter.name}_desc")
        starts = [index.text(corner(placed.coordinates[dim])[0]) for dim in order]
        if any(bound.assumed for bound in use.access.bounds):
            starts = [f"tl.cast({start}, tl.int32)" for start in starts]
        flipped = [box.axes[dim] for dim in order if box.axes[dim] is not None] == [1, 0]
        if use.action == "load":
            text = f"{descriptor}.load([{', '.join(starts)}])"
            text += f".reshape{index.shape(placed.shape[:: -1 if flipped else 1])}" * (len(order) > 2)
            return text + ".T" * flipped
        value = f"tl.cast({ast.unparse(self.filled(use.values[0]))}, {descriptor}.dtype)"
        value = f"{value}.broadcast_to{index.shape(placed.shape)}{'.T' * flipped}"
        value += f".reshape{index.shape(tuple(box.sizes[dim] for dim in order))}" * (len(order) > 2)
        return f"{descriptor}.store([{', '.join(starts)}], {value})"

    def _prefetch(self, use: Use) -> str:
        return f"{self.reference(prefetch)}({self._address(use)}, {self._mask(use) or 'tl.full((), True, tl.int1)'})"

    def _use(self, use: Use) -> str:
        argument, placed, index = use.access.argument, self._schedule.placed[use.access], self.index
        name = (use.access.parameter or argument).name
        if use.action == "mask":
            everywhere = f"tl.full({index.shape(placed.shape)}, True, tl.int1)"
            if not (mask := self._mask(use)):
                return everywhere
            return f"tl.broadcast_to({mask}, {index.shape(placed.shape)})" if placed.shape else mask
        if use.action == "index":
            return self._broadcast(index.index(placed.coordinates[0], f"{name}_index"), [*placed.coordinates], placed)
        if use.action == "offsets":
            terms = self._terms(use)
            text = " + ".join(self._scaled(name, dim, *term) for dim, term in enumerate(terms)) or "0"
            return self._broadcast(text, [term[0] for term in terms], placed)
        if use.action == "prefetch":
            return self._prefetch(use)
        if use.action == "load" and argument.name in self._variant.by_value:
            return self._scalar(argument)
        for parameter, order in self._variant.descriptors:
            if parameter == use.access.parameter:
                return self._through_descriptor(use, parameter, order)
        address, mask, value = self._address(use), self._mask(use), ast.unparse(self.filled(use.values[0]))
        options = [f"{keyword.arg}={ast.unparse(self.filled(keyword.value))}" for keyword in use.keywords]
        if use.action == "load":
            return f"tl.load({', '.join([address, *[mask, value] * bool(mask), *options])})"
        value = f"({value}) != 0" if argument.name in self._variant.booleans else value
        return f"tl.{use.action}({', '.join([address, value, *[mask] * bool(mask), *options])})"

    def _scalar(self, argument: Argument) -> str:
        constant = argument.declared.constexpr
        return self.index.slot("fixed scalar" if constant else "scalar", argument.name, argument.name)

    # ---- Syntax

    def reference(self, value: object) -> str:
        """Returns the name by which the kernel reaches one of Triton's objects."""
        name = getattr(value, "__name__", "")
        for prefix, module in (("tl", tl), ("libdevice", libdevice), ("tl.math", tl.math)):
            found = [
                key
                for key, item in vars(module).items()
                if item is value or (type(item) is type(value) is tl.dtype and item == value)
            ]
            if found:
                self.scope["libdevice"] = libdevice
                return f"{prefix}.{name if name in found else found[0]}"
        known = [key for key, item in self.scope.items() if item is value]
        name = known[0] if known else self.index.names.fresh(name or type(value).__name__)
        self.scope[name] = value if callable(value) else tl.constexpr(value)
        return name

    def _content(self, content: Symbol | Use | Argument | Element | Reference) -> str:
        reached = content.access.argument if isinstance(content, Use) and content.moves_data else content
        if isinstance(reached, Argument) and reached.name in self._variant.meta_tensors:
            # Triton skips this with the rest of a branch that a constexpr turns off.
            self.index.local.append(f'tl.static_assert(False, "{reached.name} is a meta tensor, which has no data")')
        if isinstance(content, Symbol):
            text = self.index.text(value := self._schedule.resolve(content))
            # LLVM loses a `tl.assume` that says the same.
            positive = value in self._schedule.stops() and value - 1 in self._variant.proven
            return f"tl.maximum({text}, 1)" if positive else text
        if isinstance(content, Element):
            argument = content.argument
            by_value = argument.name in self._variant.by_value
            return f"{self._scalar(argument)}.dtype" if by_value else f"{self._pointer(argument)}.dtype.element_ty"
        if isinstance(content, Reference):
            return self.reference(content.value)
        return self._use(content) if isinstance(content, Use) else self._pointer(content)

    def filled(self, node: Any) -> Any:
        """Returns a copy of some syntax with its placeholders filled in."""
        if isinstance(node, Placeholder):
            return ast.parse(self._content(node.content), mode="eval").body
        if isinstance(node, list):
            return [self.filled(item) for item in node]
        if not isinstance(node, ast.AST):
            return node
        filled = copy.copy(node)
        vars(filled).update({name: self.filled(value) for name, value in ast.iter_fields(node)}, lineno=0)
        return filled

    def _header(self, node: ast.stmt) -> str:
        if isinstance(node, ast.For):
            return f"for {ast.unparse(node.target)} in {ast.unparse(self.filled(node.iter))}:"
        if isinstance(node, ast.If | ast.While):
            return f"{'if' if isinstance(node, ast.If) else 'while'} {ast.unparse(self.filled(node.test))}:"
        return ast.unparse(self.filled(node))

    def _names_a_scalar(self, node: ast.stmt) -> bool:
        """Whether the statement reads a scalar argument for the first time.

        Its variable then becomes the kernel's parameter, and the statement is not printed.
        """
        use = getattr(getattr(node, "value", None), "content", None)
        if not isinstance(use, Use) or use.action != "load" or use.access.argument.name not in self._variant.by_value:
            return False
        key = "scalar", use.access.argument.name
        if use.access.argument.declared.constexpr or key in self.index.slots or not isinstance(node, ast.Assign):
            return False
        self.index.slots[key] = KernelParameter(ast.unparse(node.targets[0]), *key)
        return True

    def block(self, statements: list[Statement], depth: int, outermost: bool = False) -> list[tuple[str, Origin]]:
        index, indent = self.index, "    " * depth
        lines: list[tuple[str, Origin]] = []
        kept = set(index.forget)
        for statement in statements:
            origin = statement.origin
            if self._names_a_scalar(statement.node) or (_is_prefetch(statement) and not self._variant.dependent):
                continue
            try:
                header = self._header(statement.node)
            except TypeError as error:
                raise TypeError(f"{error}\n  {origin}") from None
            own = [(indent + line, origin) for line in (*index.local, header)]
            index.local = []
            if isinstance(statement.node, ast.For | ast.If | ast.While):
                own += self.block(statement.body, depth + 1) or [(f"{indent}    pass", origin)]
            if statement.otherwise:
                own += [(f"{indent}else:", origin), *self.block(statement.otherwise, depth + 1)]
            if any(
                isinstance(use, Use) and self._schedule.needs_barrier(use) for use in placeholders_in(statement.node)
            ):
                own.append((f"{indent}tl.debug_barrier()", origin))
            if outermost:
                own[:0], index.hoisted = [(indent + line, origin) for line in index.hoisted], []
            lines += own
        index.end_block(kept)
        return lines


def print_kernel(name: str, schedule: Schedule, boxes: Mapping[Parameter, Box], variant: Variant) -> PrintedKernel:
    """Returns the kernel for one variant."""
    printer = _Printer(schedule, boxes, variant)
    index = printer.index
    name = index.names.fresh(f"{name}_kernel")
    prologue, loops = printer.prologue()
    lines = ["    " + line for line in (*index.hoisted, *prologue[:1])] + [
        "    " * (1 + loops) + line for line in prologue[1:]
    ]
    index.hoisted = []
    statements = schedule.body.statements
    early = _count_early_statements(schedule.body) if variant.dependent and not loops else 0
    wait = [f"    {printer.reference(step)}()" for step in _DEPENDENT_LAUNCH_PROLOGUE if variant.dependent]
    body = printer.block(statements[:early], 1, outermost=True)
    if early:
        body += [(line, body[-1][1]) for line in wait]
    else:
        lines[:0] = wait
    body += printer.block(statements[early:], 1 + loops, outermost=True)

    kinds = ("pointer", "descriptor", "offsets", "scalar", "number", "fixed scalar", "constant")

    def place(slot: KernelParameter) -> tuple[int, int, str]:
        owner = getattr(getattr(slot.of, "argument", None), "name", slot.of)
        return (
            kinds.index(slot.kind),
            schedule.order.index(owner) if owner in schedule.order else "_stride_" in slot.name,
            slot.name,
        )

    slots = sorted(index.slots.values(), key=place)
    declared = [slot.name + ": tl.constexpr" * (slot.kind in ("constant", "fixed scalar")) for slot in slots]
    header = [f"def {name}({', '.join(declared)}):"]
    if len(header[0]) > _WIDTH:
        header = [f"def {name}(", *(f"    {text}," for text in declared), "):"]
    lines = ["@triton.jit", *header, *lines]
    origins = {len(lines) + number: origin for number, (_, origin) in enumerate(body, 1)}
    lines += [text for text, _ in body] or ["    " * (1 + loops) + "pass"]
    return PrintedKernel("\n".join(lines) + "\n", tuple(slots), printer.scope, origins)
