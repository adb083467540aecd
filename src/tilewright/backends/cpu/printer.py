"""Prints a module as C: its control flow here, and each other operation through the module that knows it."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from ..ttir import Block, Module, Operation, Type, Value
from . import analysis, collectives, debugging, memory
from .dot import dot
from .scalars import bits, c_type, formula, is_elementwise, literal
from .tiles import Elementwise, Iota, Reindexed, Stored, Tile, Uniform
from .writer import ZERO, Writer

SYMBOL = "tilewright_kernel"
_DEEPEST = 48  # of a recipe, to bound the printer's recursion
_TERMINATORS = (
    "scf.yield",
    "scf.condition",
    "tt.return",
    "tt.reduce.return",
    "tt.scan.return",
    "tt.map_elementwise.return",
)
_IGNORED = ("llvm.intr.assume", "gpu.barrier", "ttg.barrier")  # one thread runs a whole program
_DIRECT: dict[str, Callable[..., Tile | None]] = {
    "tt.load": memory.load,
    "tt.store": memory.store,
    "tt.atomic_rmw": memory.atomic_rmw,
    "tt.atomic_cas": memory.atomic_cas,
    "tt.reshape": collectives.reshape,
    "tt.expand_dims": collectives.reshape,
    "tt.join": collectives.join,
    "tt.cat": collectives.join,
    "tt.gather": collectives.gather,
    "tt.histogram": collectives.histogram,
    "tt.assert": debugging.check,
    "tt.print": debugging.show,
}
_COMBINING = {
    "tt.reduce": collectives.reduce,
    "tt.scan": collectives.scan,
    "tt.map_elementwise": collectives.map_elements,
}
_NAMES = {"tt.elementwise_inline_asm": "inline assembly", "tt.dot_scaled": "tl.dot_scaled"}


class Unsupported(Exception):
    """The kernel uses something that has no form in C. The message names it, and its line."""

    pass


@dataclass(frozen=True, slots=True)
class Printed:
    """A kernel as C."""

    text: str
    tile_bytes: int
    work: int  # 0 if a loop has no fixed count


class _Printer:
    def __init__(self, module: Module, vector_bytes: int) -> None:
        self.out = Writer()
        self._module, self._vector_bytes = module, vector_bytes
        self._tiles: dict[Value, Tile] = {}
        self._to_store = set().union(*map(analysis.tiles_to_store, module.functions.values()))

    # ---- Variables: what a loop carries, a branch yields or a block is passed

    def _variables(self, values: Sequence[Value]) -> list[Tile]:
        return [memory.result_for(self.out, value.type)[0] for value in values]

    def _assign(self, variables: Sequence[Tile], tiles: Sequence[Tile]) -> None:
        """Assigns to all the variables at once: a tile may read those that are being replaced."""
        out, pairs = self.out, list(zip(variables, tiles, strict=True))
        arrays = [(to, tile) for to, tile in pairs if isinstance(to, Stored) and getattr(tile, "array", "") != to.array]
        scalars = [(to, out.variable(to.type, _text(tile))) for to, tile in pairs if isinstance(to, Uniform)]
        deferred = []
        for position, (to, tile) in enumerate(arrays):
            read_later = any(array == to.array for _, later in arrays[position + 1 :] for array, _ in later.reads)
            if read_later or (to.array, False) in tile.reads:
                deferred.append((to, out.assign(out.array(to.type), tile)))
            else:
                out.assign(to, tile)
        for to, tile in deferred:
            out.assign(to, tile)
        for variable, value in scalars:
            out.line(f"{variable.text} = {value.text};")

    # ---- Regions

    def _print_block(self, block: Block, arguments: Sequence[Tile]) -> list[Tile]:
        """Prints all but the terminator, and returns its operands."""
        self._tiles.update(zip(block.arguments, arguments, strict=True))
        for op in block.operations[:-1]:
            try:
                results = self._operation(op, [self._tiles[operand] for operand in op.operands])
            except NotImplementedError as error:
                raise Unsupported(f"{op.origin}: the CPU backend does not support {error}") from None
            for value, tile in zip(op.results, results, strict=True):
                keep = (value in self._to_store or tile.depth > _DEEPEST) and not isinstance(tile, Uniform)
                self._tiles[value] = self.out.stored(tile) if keep else tile
        return [self._tiles[operand] for operand in block.operations[-1].operands]

    def region(self, blocks: list[Block], arguments: Sequence[Tile]) -> list[Tile]:
        """Prints a region, with `goto` between its blocks, and returns what it yields."""
        if len(blocks) == 1:
            return self._print_block(blocks[0], arguments)
        out, prefix = self.out, self.out.fresh("block")
        exits = [block.operations[-1] for block in blocks if block.operations[-1].name in _TERMINATORS]
        results = self._variables(exits[0].operands if exits else [])
        passed = {block.label: self._variables(block.arguments) for block in blocks[1:]}
        for block in _dominators_first(blocks):
            if block is not blocks[0]:
                out.line(f"{prefix}_{block.label[1:]}:;")
            operands, last = self._print_block(block, passed.get(block.label, arguments)), block.operations[-1]
            if last in exits:
                self._assign(results, operands)
                out.line(f"goto {prefix}_end;")
                continue
            headers = [f"if ({_text(operands[0])})", "else"] if last.name == "cf.cond_br" else [""]
            for header, (label, values) in zip(headers, last.branches(), strict=True):
                with out.block(header):
                    self._assign(passed[label], [self._tiles[value] for value in values])
                    out.line(f"goto {prefix}_{label[1:]};")
        out.line(f"{prefix}_end:;")
        return results

    def _combine(self, op: Operation, texts: Sequence[str]) -> list[str]:
        """Prints the combiner of a reduction or a scan for these scalars, and returns its results."""
        blocks, out = op.regions[0], self.out
        given = [out.variable(argument.type, text) for argument, text in zip(blocks[0].arguments, texts, strict=True)]
        return [_text(tile) for tile in self.region(blocks, given)]

    def _for(self, op: Operation, start: Tile, stop: Tile, step: Tile, *initial: Tile) -> list[Tile]:
        out, body = self.out, op.regions[0][0]
        yields = body.operations[-1].operands
        steps = list(map(analysis.uniform_steps, body.arguments[1:], yields))
        variables, seen = [], []
        for tile, added in zip(initial, steps, strict=True):
            if added is None:
                variables.append(memory.result_for(out, tile.type)[0])
                self._assign(variables[-1:], [tile])
                seen.append(variables[-1])
            else:  # only the total that has been added is carried
                variables.append(
                    out.variable(Type("i64") if tile.type.pointer else tile.type.scalar, "0", mutable=True)
                )
                add = Operation("tt.addptr" if tile.type.pointer else "arith.addi", [], op.block)
                seen.append(Elementwise(tile.type, add, [tile, variables[-1]]))

        bounds = [
            value.owner.number("value")
            for value in op.operands[:3]
            if value.owner and value.owner.name == "arith.constant"
        ]
        count = len(range(*bounds)) if len(bounds) == 3 and bounds[2] else math.inf
        name, sign = out.fresh("k"), "u" * ("unsignedCmp" in op.attributes)
        first, end, stride = (f"({sign}int{bits(start.type)}_t){_text(tile)}" for tile in (start, stop, step))
        with out.block(f"for ({sign}int64_t {name} = {first}; {name} < {end}; {name} += {stride})", count):
            yielded = self._print_block(body, [out.variable(start.type, name), *seen])
            for position, added in enumerate(steps):
                if added is not None:
                    terms = [_text(variables[position]), *(_text(self._tiles[value]) for value in added)]
                    yielded[position] = Uniform(variables[position].type, " + ".join(terms))
            self._assign(variables, yielded)
        return seen

    def _while(self, op: Operation, *initial: Tile) -> list[Tile]:
        test, body = op.regions[0][0], op.regions[1][0]
        carried, results = self._variables(test.arguments), self._variables(op.results)
        self._assign(carried, initial)
        with self.out.block("for (;;)", math.inf):
            condition, *passed = self._print_block(test, carried)
            self._assign(results, passed)
            self.out.line(f"if (!{_text(condition)}) break;")
            self._assign(carried, self._print_block(body, results))
        return results

    def _if(self, op: Operation, condition: Tile) -> list[Tile]:
        results = self._variables(op.results)
        for header, blocks in zip((f"if ({_text(condition)})", "else"), op.regions, strict=True):
            if blocks:
                with self.out.block(header):
                    self._assign(results, self.region(blocks, []))
        return results

    # ---- Other operations

    def _constant(self, op: Operation) -> Tile:
        type, text = op.results[0].type, op.attributes["value"].removeprefix("dense<").removesuffix(">")
        if not text.startswith(("[", '"')):
            return Uniform(type, literal(text, type))
        items = re.findall(r"[^][, ]+", text)
        if text.startswith('"'):  # the elements' bytes, in hexadecimal
            raw, size = bytes.fromhex(text[3:-1]), bits(type) // 8
            if not size:
                raise NotImplementedError("a large constant tile of booleans")
            items = [hex(int.from_bytes(raw[at : at + size], "little")) for at in range(0, len(raw), size)]
        array = self.out.array(type)
        for position, item in enumerate(items):
            self.out.line(f"{array.array}[{position}] = {literal(item, type)};")
        return array

    def _moved(self, op: Operation, tile: Tile) -> list[Tile]:
        types, rank = [result.type for result in op.results], len(tile.type.shape)
        if isinstance(tile, Uniform):
            return [replace(tile, type=type) for type in types]
        if op.name == "tt.trans":
            return [Reindexed(types[0], tile, tuple(map(op.numbers("order").index, range(rank))))]
        if op.name == "tt.broadcast":
            return [
                Reindexed(types[0], tile, tuple(axis if size > 1 else "0" for axis, size in enumerate(tile.type.shape)))
            ]
        picks = [(*range(rank - 1), half) for half in "01"] if op.name == "tt.split" else [("0",) * rank]
        return [self._as_variable(Reindexed(type, tile, pick)) for type, pick in zip(types, picks, strict=True)]

    def _as_variable(self, tile: Tile) -> Tile:
        """Returns the tile, or for a scalar a variable that holds it, as every scalar must be."""
        if tile.type.shape:
            return tile
        variable, place = memory.result_for(self.out, tile.type)
        with self.out.nest(()):
            self.out.line(f"{place(())} = {self.out.element(tile, (ZERO,))};")
        return variable

    def _operation(self, op: Operation, tiles: list[Tile]) -> Sequence[Tile]:
        """Prints one operation, and returns its results."""
        out, name = self.out, op.name
        if is_elementwise(op):
            type, types = op.results[0].type, [tile.type for tile in tiles]
            uniform = all(isinstance(tile, Uniform) for tile in tiles)
            # It is printed even if it stays a recipe, so that what is unsupported is reported at its own line.
            text = formula(op, [_text(tile) if uniform else "_" for tile in tiles], types, type)
            return [out.variable(type, text) if uniform else Elementwise(type, op, tiles)]
        if name in _DIRECT:
            result = _DIRECT[name](out, op, *tiles)
            return [result] if result else []
        if name in analysis.MOVES or name == "tt.unsplat":
            return self._moved(op, *tiles)
        if name in _COMBINING:
            return _COMBINING[name](out, op, tiles, functools.partial(self._combine, op))
        control: dict[str, Any] = {"scf.for": self._for, "scf.while": self._while, "scf.if": self._if}
        if name in control:
            return list(control[name](op, *tiles))
        if name == "tt.call":
            return self.region(self._module.functions[op.string("callee")].regions[0], tiles)
        if name == "tt.dot":
            return [dot(out, op, tiles[0], tiles[1], tiles[2], self._vector_bytes)]
        if name == "arith.constant":
            return [self._constant(op)]
        if name == "tt.make_range":
            return [Iota(op.results[0].type, op.number("start"))]
        if name in ("tt.get_program_id", "tt.get_num_programs"):
            return [Uniform(Type("i32"), f"{'program' if name.endswith('id') else 'grid'}{op.number('axis')}")]
        if name == "ub.poison":
            return [Uniform(op.results[0].type, "0")]
        if name in _IGNORED:
            return []
        raise NotImplementedError(_NAMES.get(name, f"the operation {name}"))


def _text(tile: Tile) -> str:
    assert isinstance(tile, Uniform)
    return tile.text


def _dominators_first(blocks: list[Block]) -> list[Block]:
    """Returns the reachable blocks in an order in which each value is defined before it is used."""
    by_label = {block.label: block for block in blocks}
    order: list[Block] = []

    def visit(block: Block) -> None:
        for label in reversed(block.operations[-1].successors):
            if label in by_label:
                visit(by_label.pop(label))
        order.append(block)

    visit(blocks[0])
    return order[::-1]


def print_module(module: Module, vector_bytes: int) -> Printed:
    """Returns a C function that runs a range of a grid's programs. `runtime/drivers/cpu.cpp` calls it."""
    printer = _Printer(module, vector_bytes)
    out, blocks = printer.out, module.entry.regions[0]
    try:
        arguments = [
            out.variable(value.type, f"*({c_type(value.type, stored=True)}*)parameters[{position}]")
            for position, value in enumerate(blocks[0].arguments)
        ]
    except NotImplementedError as error:
        raise Unsupported(f"the CPU backend does not support {error}") from None
    out.line("const int32_t grid0 = grid[0], grid1 = grid[1], grid2 = grid[2];")
    out.line("int32_t program0 = begin % grid0, program1 = begin / grid0 % grid1, program2 = begin / grid0 / grid1;")
    with out.block("for (; begin < end; ++begin)"):
        printer.region(blocks, arguments)
        out.line("if (++program0 == grid0 && (program0 = 0, ++program1 == grid1)) program1 = 0, ++program2;")
    lines = [
        resources.files(__package__).joinpath("prelude.h").read_text(),
        *out.definitions.values(),
        "struct Tiles {",
        *(f"  {field}" for field in out.fields or ["char none;"]),
        "};",
        f"const char* {SYMBOL}(void** parameters, const uint32_t* grid, uint64_t begin, uint64_t end,",
        "                              struct Tiles* restrict t) {",
        *(f"  {line}" for line in out.lines),
        "  return 0;",
        "}\n",
    ]
    return Printed("\n".join(lines), out.bytes, math.ceil(out.work) if out.work < 2**31 else 0)
