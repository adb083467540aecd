"""Reads MLIR's generic text into a small typed IR, for `writes.py` and the CPU backend. Start at `parse`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True, slots=True)
class Type:
    """The type of a scalar or a tile."""

    element: str  # "i32", "f16", "f8E5M2" and so on; for a pointer, what it points to
    shape: tuple[int, ...] = ()  # empty for a scalar
    pointer: bool = False

    @property
    def scalar(self) -> Type:
        return Type(self.element, (), self.pointer)


@dataclass(eq=False)
class Value:
    """An operation's result or a block's argument."""

    name: str
    text: str = ""  # of its type
    owner: Operation | None = None  # None for a block's argument
    users: list[Operation] = field(default_factory=list, repr=False)

    @cached_property
    def type(self) -> Type:
        match = re.fullmatch(r"(?:tensor<((?:\d+x)+))?(!tt\.ptr<)*(\w+)(?:, [^>]*)?>*", self.text)
        if not match:
            raise NotImplementedError(f"the type {self.text}")
        element = "i64" if self.text.count("!tt.ptr") > 1 else match[3]
        return Type(element, tuple(map(int, re.findall(r"\d+", match[1] or ""))), bool(match[2]))


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    parent: Operation | None = None


@dataclass(eq=False, repr=False)
class Operation:
    """One operation, such as "tt.load". `properties` is the text of its attributes."""

    name: str
    operands: list[Value]
    block: Block
    results: list[Value] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)
    regions: list[list[Block]] = field(default_factory=list)
    properties: str = ""
    origin: str = ""  # "kernels.py:14", in the user's code

    @cached_property
    def attributes(self) -> dict[str, str]:
        """The text of each attribute's value, without its type."""
        pairs = (part.partition(" = ") for part in _split(self.properties))
        return {name: value if value.startswith('"') else value.rsplit(" : ", 1)[0] for name, _, value in pairs}

    def number(self, name: str) -> int:
        return int(self.attributes[name])

    def numbers(self, name: str) -> list[int]:
        return list(map(int, re.findall(r"-?\d+", self.attributes[name].partition(":")[2])))

    def string(self, name: str) -> str:
        """Returns the text of an attribute that is a string or a symbol."""
        quoted = self.attributes[name].removeprefix("@").removeprefix('"').removesuffix('"').encode()
        unescaped = re.sub(rb"\\(\\|..)", lambda m: m[1] if m[1] == b"\\" else bytes.fromhex(m[1].decode()), quoted)
        return unescaped.decode(errors="replace")

    def branches(self) -> list[tuple[str, list[Value]]]:
        """Returns each label of a `cf` branch, with the values that it passes."""
        if self.name == "cf.br":
            return [(self.successors[0], self.operands)]
        split = 1 + self.numbers("operandSegmentSizes")[1]
        return [(self.successors[0], self.operands[1:split]), (self.successors[1], self.operands[split:])]

    def walk(self) -> Iterator[Operation]:
        yield self
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()


@dataclass(frozen=True)
class Module:
    """A kernel, which is `entry`, and the functions that it calls."""

    functions: dict[str, Operation]
    entry: Operation


_STRING = r'"(?:[^"\\]|\\.)*"'
_PUNCTUATION = re.compile(_STRING + r"|->|[][<>(){},]")
_NESTING = dict.fromkeys("[<({", 1) | dict.fromkeys("]>)}", -1)
_OPERATION = re.compile(r'(?:(%[^"]*) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^]]*)\])?(.*)')
_TAIL = re.compile(r".* : \(.*\) -> (.*?)(?: loc\((.*)\))?")


def _split(text: str) -> list[str]:
    """Splits text at the commas outside brackets and strings."""
    parts, depth, start = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        depth += _NESTING.get(match[0], 0)
        if match[0] == "," and depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def _take_properties(text: str) -> tuple[str, str]:
    """Splits off the ` <{...}>` that may start `text`. Brackets are counted, since a layout has the same ones."""
    depth = 0
    for match in _PUNCTUATION.finditer(text) if text.startswith(" <{") else ():
        depth += _NESTING.get(match[0], 0)
        if depth == 0:
            return text[3 : match.start() - 1], text[match.end() :]
    return "", text


class _Reader:
    def __init__(self, text: str) -> None:
        self._locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))
        self._lines = (line.strip() for line in text.split("\n") if line.strip() and not line.startswith(("#", "!")))
        self._scopes: list[dict[str, Value]] = [{}]
        self._undefined: dict[str, Value] = {}  # a block may be printed before the one that dominates it

    def module(self) -> Operation:
        return self._operation(next(self._lines), Block())

    def _use(self, name: str) -> Value:
        for scope in reversed(self._scopes):
            if name in scope:
                return scope[name]
        return self._undefined.setdefault(name, Value(name))

    def _define(self, name: str, text: str, owner: Operation | None) -> Value:
        value = self._scopes[-1][name] = self._undefined.pop(name, Value(name))
        value.text, value.owner = text, owner
        return value

    def _origin(self, location: str) -> str:
        """Returns the innermost place that is not in Triton's own library."""
        places = []
        pending = [location]
        while pending:
            text = pending.pop()
            if match := re.match(f"({_STRING}):(\\d+)", text):
                places.append(f"{os.path.basename(match[1][1:-1])}:{match[2]}")
            pending += [self._locations[alias] for alias in reversed(re.findall(r"#loc\d*", re.sub(_STRING, "", text)))]
        own = [place for place in places if not place.startswith(("standard.py:", "random.py:", "core.py:"))]
        return (own or places or [""])[0]

    def _operation(self, line: str, block: Block) -> Operation:
        match = _OPERATION.fullmatch(line)
        if not match:
            raise NotImplementedError(f"the IR {line[:80]!r}")
        results, name, operands, successors, tail = match.groups("")
        properties, tail = _take_properties(tail)
        operation = Operation(name, [self._use(operand) for operand in _split(operands)], block)
        operation.successors, operation.properties = _split(successors), properties
        for operand in operation.operands:
            operand.users.append(operation)
        while tail.endswith("{"):
            tail = self._region(operation)
        ending = _TAIL.fullmatch(tail)
        if not ending:
            raise NotImplementedError(f"the IR {line[:80]!r}")
        types = _split(ending[1][1:-1] if ending[1].startswith("(") else ending[1])
        names = []
        for group in _split(results):
            base, _, count = group.partition(":")
            names += [f"{base}#{index}" for index in range(int(count))] if count else [base]
        operation.results = [self._define(*pair, operation) for pair in zip(names, types, strict=True)]
        operation.origin = self._origin(ending[2] or "")
        return operation

    def _region(self, parent: Operation) -> str:
        """Reads a region into its parent, and returns the line that closes it."""
        blocks: list[Block] = []
        parent.regions.append(blocks)
        self._scopes.append({})
        while not (line := next(self._lines)).startswith("}"):
            header = re.match(r"(\^\w+)(?:\((.*)\))?:", line)
            if header or not blocks:
                blocks.append(Block(header[1] if header else "", parent=parent))
            if not header:
                blocks[-1].operations.append(self._operation(line, blocks[-1]))
                continue
            for argument in _split(header[2] or ""):
                name, _, text = argument.partition(": ")
                blocks[-1].arguments.append(self._define(name, text.partition(" loc(")[0], None))
        self._scopes.pop()
        return line


def parse(text: str) -> Module:
    """Reads a module that MLIR printed in its generic form."""
    functions = [op for op in _Reader(text).module().regions[0][0].operations if op.name == "tt.func"]
    entry = next(op for op in functions if op.attributes.get("sym_visibility", '"public"') == '"public"')
    return Module({function.string("sym_name"): function for function in functions}, entry)
