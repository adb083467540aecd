"""One element of an elementwise operation, as a C expression.

Integers are signed in C, and pointers are integers. Floats narrower than 32 bits are their bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ttir import Operation, Type
from .libdevice import external

_FLOATS = {"f32": 32, "f64": 64}
_NARROW = {"f16": 16, "bf16": 16, "f8E5M2": 8, "f8E4M3FN": 8}


def bits(type: Type) -> int:
    if type.pointer:
        return 64
    if type.element[1:].isdigit() or type.element in _NARROW:
        return _NARROW.get(type.element) or int(type.element[1:])
    raise NotImplementedError(f"the type {type.element}")


def is_float(type: Type) -> bool:
    return not type.pointer and not type.element.startswith("i")


def is_narrow(type: Type) -> bool:
    return is_float(type) and bits(type) < 32


def pointee_bytes(type: Type) -> int:
    return max(bits(Type(type.element)) // 8, 1)


def c_type(type: Type, stored: bool = False) -> str:
    if is_float(type) and type.element in _FLOATS:
        return "float" if type.element == "f32" else "double"
    return f"int{bits(type)}_t" if bits(type) > 1 else "int8_t" if stored else "_Bool"


def c_string(text: str) -> str:
    plain = b" _.,:;()[]<>=+-*!'#"
    return '"' + "".join(chr(b) if bytes([b]).isalnum() or b in plain else f"\\{b:03o}" for b in text.encode()) + '"'


def signed(text: str, type: Type) -> str:
    return f"(-{text})" if bits(type) == 1 else text


def unsigned(text: str, type: Type) -> str:
    return text if bits(type) == 1 else f"(uint{bits(type)}_t){text}"


def widened(text: str, type: Type) -> str:
    """Returns the expression as a C float, if its type is a narrower float."""
    return f"tw_from_{type.element}({text})" if is_narrow(type) else text


def narrowed(text: str, type: Type, truncate: bool = False) -> str:
    """Returns a C float as the bits of `type`, if that is a narrower float."""
    return f"tw_to_{type.element}({text}, {int(truncate)})" if is_narrow(type) else text


def literal(text: str, type: Type) -> str:
    if not is_float(type):
        value = {"true": 1, "false": 0}[text] if text in ("true", "false") else int(text, 0)
        return f"(({c_type(type)}){value % 2**64:#x}ull)" if not 0 <= value < 2**31 else f"(({c_type(type)}){value})"
    if text.startswith("0x"):
        return f"(({c_type(type)}){text})" if is_narrow(type) else f"tw_bits_{type.element}({text})"
    return narrowed(f"({float(text)!r}{'' if type.element == 'f64' else 'f'})", type)


# {a}, {b} and {c} are the operands; {sa} and {ua} read one as signed or unsigned; {bits} is their width.
_INTEGER = {
    "addi": "{a} + {b}",
    "subi": "{a} - {b}",
    "muli": "{a} * {b}",
    "andi": "{a} & {b}",
    "ori": "{a} | {b}",
    "xori": "{a} ^ {b}",
    "divsi": "{b} == 0 ? 0 : {sb} == -1 ? -{a} : {a} / {b}",
    "remsi": "{b} == 0 || {sb} == -1 ? 0 : {a} % {b}",
    "divui": "{b} == 0 ? 0 : {ua} / {ub}",
    "remui": "{b} == 0 ? 0 : {ua} % {ub}",
    "shli": "{ub} < {bits} ? {ua} << {ub} : 0",
    "shrui": "{ub} < {bits} ? {ua} >> {ub} : 0",
    "shrsi": "{a} >> ({ub} < {bits} ? {ub} : {bits} - 1)",
    "maxsi": "{sa} > {sb} ? {a} : {b}",
    "minsi": "{sa} < {sb} ? {a} : {b}",
    "maxui": "{ua} > {ub} ? {a} : {b}",
    "minui": "{ua} < {ub} ? {a} : {b}",
    "absi": "{a} < 0 ? -{a} : {a}",
    "mulhiui": "({wide}){ua} * {ub} >> {bits}",
    "extsi": "{sa}",
    "extui": "{ua}",
    "trunci": "{a}",
    "int_to_ptr": "{a}",
    "ptr_to_int": "{a}",
}
# {f} is the suffix of the C library's name for this width.
_FLOAT = {
    "addf": "{a} + {b}",
    "subf": "{a} - {b}",
    "mulf": "{a} * {b}",
    "divf": "{a} / {b}",
    "precise_divf": "{a} / {b}",
    "negf": "-{a}",
    "remf": "fmod{f}({a}, {b})",
    "maxnumf": "({a} > {b}) | ({b} != {b}) ? {a} : {b}",
    "minnumf": "({a} < {b}) | ({b} != {b}) ? {a} : {b}",
    "maximumf": "({a} > {b}) | ({a} != {a}) ? {a} : {b}",
    "minimumf": "({a} < {b}) | ({a} != {a}) ? {a} : {b}",
    "absf": "fabs{f}({a})",
    "precise_sqrt": "sqrt{f}({a})",
    "rsqrt": "1 / sqrt{f}({a})",
    "fma": "fma{f}({a}, {b}, {c})",
    **{name: name + "{f}({a})" for name in ("sqrt", "floor", "ceil", "sin", "cos")},
    **{name: "{ours}" + name + "{f}({a})" for name in ("exp", "exp2", "log", "log2", "erf", "tanh")},
}
_ORDERS = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")  # by arith.cmpi's predicate: signed, then unsigned
# By arith.cmpf's predicate. The second half holds where the opposite one in the first half does not.
_ORDERED = ("0", "{a} == {b}", "{a} > {b}", "{a} >= {b}", "{a} < {b}", "{a} <= {b}", "({a} < {b}) | ({a} > {b})")
_FLOAT_TESTS = (*_ORDERED, "({a} == {a}) & ({b} == {b})", *(f"!({test})" for test in _ORDERED[:0:-1]))
_FLOAT_TESTS += ("({a} != {a}) | ({b} != {b})", "1")
_CASTS = ("extf", "truncf", "fp_to_fp", "sitofp", "uitofp", "fptosi", "fptoui")
_OTHERS = ("cmpi", "cmpf", "select", "addptr", "bitcast", "clampf", "extern_elementwise")


def is_elementwise(op: Operation) -> bool:
    name = op.name.partition(".")[2]
    return name in _INTEGER or name in _FLOAT or name in _CASTS or name in _OTHERS


def saturated(text: str, width: int, is_signed: bool) -> str:
    """Converts a float to an integer as a GPU does: to the nearest one that the type has, and NaN to 0."""
    name, top = f"{'' if is_signed else 'U'}INT{width}", width - is_signed
    bottom = f"{text} <= -0x1p{top}f ? {name}_MIN : {text} != {text}" if is_signed else f"!({text} > 0)"
    return f"{text} >= 0x1p{top}f ? {name}_MAX : {bottom} ? 0 : ({name.lower()}_t){text}"


def _cast(name: str, op: Operation, text: str, source: Type, result: Type) -> str:
    if name in ("fptosi", "fptoui"):
        return saturated(widened(text, source), max(bits(result), 8), name == "fptosi")
    value = {"sitofp": signed, "uitofp": unsigned}.get(name, widened)(text, source)
    truncate = op.attributes.get("rounding") == "0"
    if is_narrow(result) and bits(source) > (32 if is_float(source) else 16):
        value = f"tw_to_odd({value})"
    elif truncate and (source.element, result.element) == ("f64", "f32"):
        value = f"tw_truncated({value})"
    return narrowed(value, result, truncate)


def formula(op: Operation, operands: Sequence[str], types: Sequence[Type], result: Type) -> str:
    """Returns one element of an elementwise operation.

    The operands must be names, or otherwise safe to repeat and to put beside any operator.
    """
    name, first = op.name.partition(".")[2], types[0] if types else result
    if name == "select":
        return "{} ? {} : {}".format(*operands)
    if name == "addptr":
        return f"{operands[0]} + (int64_t){signed(operands[1], types[1])} * {pointee_bytes(first)}"
    if name == "bitcast":
        text = f"tw_{first.element}_bits({operands[0]})" if c_type(first) in ("float", "double") else operands[0]
        return f"tw_bits_{result.element}({text})" if c_type(result) in ("float", "double") else text
    if name in _CASTS:
        return _cast(name, op, operands[0], first, result)
    if name == "extern_elementwise":
        return narrowed(external(op.string("symbol"), list(map(widened, operands, types)), saturated), result)

    fields: dict[str, object] = {"bits": bits(first), "wide": "unsigned __int128" if bits(first) == 64 else "uint64_t"}
    fields |= {"f": "" if first.element == "f64" else "f", "ours": "" if first.element == "f64" else "tw_"}
    for letter, text in zip("abc", operands, strict=False):
        fields |= {letter: widened(text, first), f"s{letter}": signed(text, first), f"u{letter}": unsigned(text, first)}
    if name == "cmpi":
        kind = "u" if op.number("predicate") >= 6 else "s"
        return f"{fields[kind + 'a']} {_ORDERS[op.number('predicate')]} {fields[kind + 'b']}"
    if name == "cmpf":
        return _FLOAT_TESTS[op.number("predicate")].format(**fields)
    if name == "clampf":
        below = "{a} < {b}" if op.number("propagateNan") else "!({a} >= {b})"
        return narrowed((below + " ? {b} : {a} > {c} ? {c} : {a}").format(**fields), result)
    if name in _FLOAT:
        return narrowed(_FLOAT[name].format(**fields), result)
    text = _INTEGER[name].format(**fields)
    return f"({text}) & 1" if bits(result) == 1 else text
