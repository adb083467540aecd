"""`tl.device_assert` and `tl.device_print`."""

from __future__ import annotations

from ..ttir import Operation
from .scalars import bits, c_string, c_type, is_float, unsigned, widened
from .tiles import Tile
from .writer import Writer


def check(out: Writer, op: Operation, condition: Tile) -> None:
    message = c_string(f"{op.origin}: assertion failed: {op.string('message')}")
    with out.nest(condition.type.shape) as index:
        out.line(f"if (!{out.element(condition, index)}) return {message};")


def _converted(text: str, tile: Tile, in_hex: bool, is_signed: bool) -> tuple[str, str]:
    """Returns a conversion for printf, and its argument."""
    type = tile.type
    if in_hex or type.pointer:
        raw = f"tw_{type.element}_bits({text})" if c_type(type) in ("float", "double") else text
        return f"0x%0{max(bits(type) // 4, 1)}llx", f"(unsigned long long){unsigned(raw, type)}"
    if is_float(type):
        return "%f", widened(text, type)
    return ("%lld", f"(long long){text}") if is_signed else ("%llu", f"(unsigned long long){unsigned(text, type)}")


def show(out: Writer, op: Operation, *tiles: Tile) -> None:
    start, prefix = "pid (%d, %d, %d)", c_string(op.string("prefix"))
    if not tiles:
        out.line(f'printf("{start}%s\\n", program0, program1, program2, {prefix});')
    for position, tile in enumerate(tiles):
        with out.nest(tile.type.shape) as index:
            text, is_signed = out.element(tile, index).text, bool(op.numbers("isSigned")[position])
            conversion, value = _converted(text, tile, op.attributes["hex"] == "true", is_signed)
            which = f"(operand {position}) " * (len(tiles) > 1)
            template = f"{start} idx ({', '.join('%d' for _ in index)})%s{which}{conversion}\\n"
            values = ", ".join([*(f"(int){at}" for at in index), prefix, value])
            out.line(f'printf("{template}", program0, program1, program2, {values});')
    out.line("fflush(stdout);")
