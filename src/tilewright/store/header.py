"""A bundle's header for C99 and C++: one typed function for each of its own."""

from __future__ import annotations

import struct
import textwrap
from collections.abc import Iterator

from ..errors import ArgumentError
from ..plan.values import OWN_DEFAULT
from .bundle import Contents
from .c_text import Names, comment, spelled, string
from .manifest import Json
from .summary import summarise

# For the kinds that a parameter has been saved with: its type, and the `tw_value` of a variable `{0}` of that type.
_TYPES = {
    frozenset({"tensor"}): ("const DLTensor*", "tw_tensor({0})"),
    frozenset({"tensor", "none"}): ("const DLTensor*", "tw_tensor({0})"),
    frozenset({"int"}): ("int64_t", "tw_int({0})"),
    frozenset({"float"}): ("double", "tw_float({0})"),
    frozenset({"bool"}): ("bool", "tw_bool({0})"),
    frozenset({"dtype"}): ("DLDataType", "tw_dtype({0})"),
    frozenset({"string"}): ("const char*", "tw_string({0})"),
    frozenset({"string", "none"}): ("const char*", "{0} ? tw_string({0}) : tw_of_kind(TW_NONE)"),
}
_ANY = ("tw_value", "{0}")
_WIDTH = 116
_MOST_EMBEDDED = 64 << 20


def _listed(opening: str, items: list[str], closing: str) -> str:
    """Returns items between brackets: on one line if they fit, and else on a line each."""
    if len(line := opening + ", ".join(items) + closing) <= _WIDTH:
        return line
    indent = " " * (len(opening) - len(opening.lstrip()) + 4)
    return opening + ",".join(f"\n{indent}{item}" for item in items) + closing


def _documentation(summary: Json, names: list[str]) -> Iterator[str]:
    trees = summary["trees"]

    def across(key: str) -> list[str]:
        return list(dict.fromkeys(text for tree in trees for text in tree[key]))

    yield f"{summary['name']}({', '.join(parameter['name'] for parameter in summary['parameters'])})"
    if summary["doc"]:
        yield f"\n{summary['doc']}"
    yield ""
    for name, parameter in zip(names, summary["parameters"], strict=True):
        saved = " or ".join(dict.fromkeys(tree["signature"][parameter["name"]] for tree in trees))
        default = f"; the default is {parameter['default']}" if parameter["default"] else ""
        yield f"@param {name} {saved}{default}"
    yield f"\nResults: {' or '.join(across('returns'))}"
    if across("writes"):
        yield f"Writes: {', '.join(across('writes'))}"
    yield from (f"Refuses: {message}" for message in across("refusals")[:8])
    for configuration in dict.fromkeys(tree["configuration"] for tree in trees):
        targets = dict.fromkeys(tree["target"] for tree in trees if tree["configuration"] == configuration)
        yield f"Targets{configuration and ' with '}{configuration}: {', '.join(targets)}"


def _function(function: Json, summary: Json, name: str, table: str, field: str) -> str:
    scope = Names([table])
    names = [scope.claim(parameter["name"]) for parameter in summary["parameters"]]
    functions, stream, allocator, results, arguments = map(
        scope.claim, ("functions", "stream", "allocator", "results", "arguments")
    )
    declared, values = [], []
    for at, parameter in enumerate(names):
        forms = [tree["signature"][at] for tree in function["trees"]]
        kinds = frozenset("default" if form.get("value") == OWN_DEFAULT else form["kind"] for form in forms)
        c_type, value = _TYPES.get(kinds, _ANY)
        declared.append(f"{c_type} {parameter}")
        values.append(value.format(parameter))
    tail = [f"void* {stream}", f"const tw_allocator* {allocator}", f"tw_results** {results}"]
    call = [f"{functions}->{field}", arguments, str(len(names)), stream, allocator, results]
    return "\n".join(
        [
            comment("\n".join(_documentation(summary, names))),
            _listed(f"static inline tw_status {name}(", [f"const {table}* {functions}", *declared, *tail], ") {"),
            _listed(f"  const tw_value {arguments}[] = {{", values, "};"),
            _listed("  return tw_call(", call, ");"),
            "}",
        ]
    )


def _table(table: str, bind: str, fields: dict[str, str]) -> str:
    return "\n".join(
        [
            comment("The bundle's functions. A member may be replaced, as by tw_function_configured."),
            f"typedef struct {table} {{",
            *(f"  tw_function* {field};" for field in fields.values()),
            f"}} {table};\n",
            comment("Finds each function. They are valid until the bundle is closed."),
            f"static inline tw_status {bind}(tw_bundle* bundle, {table}* functions) {{",
            "  tw_status status = TW_OK;",
            *(
                f"  if (status == TW_OK) status = tw_bundle_find(bundle, {string(name)}, &functions->{field});"
                for name, field in fields.items()
            ),
            "  return status;\n}",
        ]
    )


def _embedded(name: str, contents: Contents) -> str:
    if sum(constant.size for constant in contents.constants.values()) > _MOST_EMBEDDED:
        raise ArgumentError(f"a header holds at most {_MOST_EMBEDDED >> 20} MiB of weights. Ship the bundle's file.")
    bundle = b"".join(contents.checked_pieces())
    # Compilers take far longer over an array of bytes, and C99 limits the length of a string.
    words = [f"0x{word:016x}," for (word,) in struct.iter_unpack("<Q", bundle + bytes(-len(bundle) % 8))]
    rows = "\n".join(" ".join(words[start : start + 5]) for start in range(0, len(words), 5))
    return "\n".join(
        [
            comment("Opens the copy of the bundle that is in this header. Call it from one source file only."),
            f"static inline tw_status {name}(tw_bundle** bundle) {{",
            f"  static const uint64_t words[] = {{\n{textwrap.indent(rows, ' ' * 6)}\n  }};",
            f"  return tw_bundle_read(words, {len(bundle)}, bundle);\n}}",
        ]
    )


def header(contents: Contents, prefix: str, embed: bool = False) -> str:
    """Returns a header whose names all start with `prefix`. It holds no path, so it and the bundle can be moved."""
    prefix = spelled(prefix).strip("_") or "bundle"
    scope = Names()
    table, bind, embedded = (scope.claim(f"{prefix}_{name}") for name in ("functions", "bind", "embedded"))
    members = Names([table])
    fields = {function["name"]: members.claim(function["name"]) for function in contents.functions}
    guard = f"TILEWRIGHT_GENERATED_{table}"
    parts = [
        comment(
            "Generated by Tilewright. Do not edit.\n\n"
            f"Open the bundle with {embedded if embed else 'tw_bundle_open'} and pass it to {bind}. "
            "Each function below takes its own arguments, then the stream, allocator and results of tw_call."
        )
        + f"\n#ifndef {guard}\n#define {guard}",
        "#include <stdbool.h>\n#include <tilewright.h>",
        _table(table, bind, fields),
    ]
    for function, summary in zip(contents.functions, summarise(contents)["functions"], strict=True):
        name = scope.claim(f"{prefix}_{function['name']}")
        parts.append(_function(function, summary, name, table, fields[function["name"]]))
    return "\n\n".join([*parts, *([_embedded(embedded, contents)] if embed else []), "#endif\n"])
