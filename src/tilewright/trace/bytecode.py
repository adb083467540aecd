"""Finds in a function's bytecode which names it reads, and what it does with their values.

`state/` follows these names to learn which Python state a plan depends on. Any instruction that is not recognised
here counts as letting a value escape. So a new version of Python may cause more guards, but not fewer.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

_PADDING = ("CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_COPIES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")
_SWAPS = ("SWAP", "ROT_TWO", "ROT_THREE")
# With these, code can read attributes that it does not name.
_REFLECTION = frozenset(("getattr", "hasattr", "vars", "dir", "asdict", "astuple", "__getattribute__"))


@dataclass
class Reads:
    """What some code may read. A name is that of a variable or of an attribute: `config` in `self.config.size`."""

    globals: set[str] = field(default_factory=set)
    imports: set[tuple[int, str]] = field(default_factory=set)  # the level and the module of each import statement
    attributes: set[str] = field(default_factory=set)  # of any object
    attributes_of: set[tuple[str, str]] = field(default_factory=set)  # `name.attribute`
    keys_of: set[tuple[str, object]] = field(default_factory=set)  # `name[key]` or `name.get(key)`, with a constant key
    escaping: set[str] = field(default_factory=set)  # names whose values are called, passed on, or used in other ways
    optional: set[str] = field(default_factory=set)  # attributes whose absence the code can observe
    strings: set[str] = field(default_factory=set)  # its constants
    opened: set[str] = field(default_factory=set)  # names of whose values it may read any attribute
    counters: set[str] = field(default_factory=set)  # names in `name += 1`, which matter only if they are tensors
    opens_any: bool = False  # it may do so for a value that it was passed

    def update(self, other: Reads) -> None:
        for name, value in vars(other).items():
            vars(self)[name] |= value


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings_in(item)


def _loaded_names(instruction: dis.Instruction) -> tuple[str, ...]:
    """Returns the names whose values the instruction pushes. Python 3.13 merges two loads into one instruction."""
    opname, names = instruction.opname, instruction.argval
    if opname in (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS) or "LOAD_FAST" in opname or "DEREF" in opname:
        return () if opname in ("STORE_DEREF", "DELETE_DEREF") else names if isinstance(names, tuple) else (names,)
    return ()


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _increment_length(code: Sequence[dis.Instruction]) -> int:
    """Returns how many instructions make up `name += 1`, `name.count += 1` or `name[key] += 1` here, or else 0.

    Such a counter is written, but nothing that a plan holds depends on it.
    """
    at = 1
    if code[at].opname in _CONSTANT_LOADS and code[at + 1].opname in _COPIES:
        at += 1
    if is_member := code[at].opname in _COPIES:
        at += 1 + (code[at + 1].opname in _COPIES)
        if code[at].opname != "LOAD_ATTR" and not _is_subscript(code[at]):
            return 0
        at += 1
    adds = code[at + 1].opname == "INPLACE_ADD" or code[at + 1].argrepr == "+="
    if code[at].opname not in _CONSTANT_LOADS or not adds:
        return 0
    at += 2
    while code[at].opname in _SWAPS:
        at += 1
    return at + 1 if code[at].opname.startswith("STORE") and (is_member or code[at].argval == code[0].argval) else 0


def _read_use(reads: Reads, name: str, following: Sequence[dis.Instruction]) -> None:
    """Records what the instructions after the load of `name` do with its value."""
    first, second = following[:2]
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        is_constant_key = second.opname in _CONSTANT_LOADS and (
            _is_call(following[2]) or (following[2].opname in _CONSTANT_LOADS and _is_call(following[3]))
        )
        if first.argval == "__dict__":
            reads.opened.add(name)
        elif first.argval == "get" and is_constant_key:
            reads.keys_of.add((name, second.argval))
        else:
            reads.attributes_of.add((name, first.argval))
    elif first.opname in _CONSTANT_LOADS and _is_subscript(second):
        reads.keys_of.add((name, first.argval))
    elif first.opname != "STORE_ATTR" and not (first.opname in _CONSTANT_LOADS and second.opname == "STORE_SUBSCR"):
        reads.escaping.add(name)


def _is_call(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("CALL", "PRECALL"))


def _read_reflection(reads: Reads, function: str, following: Sequence[dis.Instruction]) -> None:
    """Records the attribute in `getattr(a.b, "name")`, or else the object in a call such as `vars(a.b)`."""
    steps = [step for step in following if step.opname != "PUSH_NULL"]
    end = next((at for at, step in enumerate(steps) if at and step.opname != "LOAD_ATTR"), 1)
    names, rest = _loaded_names(steps[end - 1]), [*steps[end:], *steps[-1:] * 3]
    is_named = rest[0].opname == "LOAD_CONST" and isinstance(rest[0].argval, str)
    if function.endswith("attr") and len(names) == 1 and is_named and (_is_call(rest[1]) or _is_call(rest[2])):
        reads.optional.add(rest[0].argval)
    elif function == "__getattribute__":
        reads.opened.add("self")
    elif names and ("FAST" not in steps[end - 1].opname or names[0] in ("self", "cls")):
        reads.opened.add(names[0])
        reads.opens_any |= any(map(_is_subscript, rest[:3]))  # the object is an item of what was named
    else:
        reads.opens_any = True


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    """Returns what the code, and the functions defined in it, may read. The result is shared: do not change it."""
    reads = Reads(strings={text for constant in code.co_consts for text in _strings_in(constant)})
    instructions = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    count, at = len(instructions), 0
    instructions += instructions[-1:] * 16  # so that a pattern can always look ahead
    while at < count:
        step, following = instructions[at], instructions[at + 1 : at + 16]
        names = _loaded_names(step)
        if len(names) == 1 and (length := _increment_length([step, *following])):
            loads = (load for load in instructions[at : at + length] if load.opname in (*_GLOBAL_LOADS, "LOAD_ATTR"))
            reads.counters.update(load.argval for load in loads)
            at += length
            continue
        if step.opname in _GLOBAL_LOADS:
            reads.globals.update(names)
        elif step.opname in _ATTRIBUTE_LOADS:
            reads.attributes.update(names)
        elif step.opname == "IMPORT_NAME":
            reads.imports.add((instructions[at - 2].argval, step.argval))
        reads.opens_any |= step.opname == "MATCH_CLASS" or "attrgetter" in names
        if names and names[-1] in _REFLECTION:
            _read_reflection(reads, names[-1], following)
        if names:
            reads.escaping.update(names[:-1])
            _read_use(reads, names[-1], following)
        at += 1

    if "super" in reads.globals:  # it passes `self` on without loading it
        reads.escaping.update(code.co_varnames[:1])
    if "AttributeError" in reads.globals:
        reads.optional |= reads.attributes
    if reads.globals & {"globals", "eval"}:
        reads.optional |= reads.strings
        reads.globals |= reads.strings
    reads.attributes |= reads.optional
    reads.escaping |= reads.optional
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            reads.update(reads_of(constant))
    return reads
