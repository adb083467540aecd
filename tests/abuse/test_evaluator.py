"""Each operation of a plan's code on extreme operands, against Python and docs/bundle-format.md."""

import itertools
import math
import operator
import struct

import numpy as np
import pytest
from abuse.manifests import Manifest

import tilewright as tw

INTS = [0, 1, 2, 3, 7, 62, 63, 64, 1024, 2**31, 2**32 + 1, 2**62, 2**62 + 1, 2**63 - 1]
INTS += [-value for value in INTS[1:]] + [-(2**63)]
FLOATS = [0.0, 0.5, 1.0, 2.5, 1e-320, 1e300, 2.0**63 - 1024, 2.0**63, math.inf]
FLOATS += [-value for value in FLOATS] + [math.nan]


def next_power_of_2(a):
    return 1 << (a - 1).bit_length() if a > 0 else 0


def bucket(a, b):
    product = (a ^ next_power_of_2(b).bit_length()) * 0x9E3779B97F4A7C15 % 2**64
    return ((product ^ product >> 32) + 2**63) % 2**64 - 2**63


def power(a, b):
    return math.pow(a, b) if math.isfinite(a) and math.isfinite(b) else float(np.float64(a) ** b)


ON_INTS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "eq", "lt")} | {
    "min": min,
    "max": max,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "shift_left": lambda a, b: a << min(b, 200),
    "shift_right": operator.rshift,
    "bucket": bucket,
}
ON_FLOATS = {f"f{name}": getattr(operator, name) for name in ("add", "sub", "mul", "eq", "lt")}
OPERATIONS = {name: (meaning, [INTS] * 2) for name, meaning in ON_INTS.items()}
OPERATIONS |= {
    name: (meaning, [FLOATS] * 2) for name, meaning in (ON_FLOATS | {"fdiv": operator.truediv, "fpow": power}).items()
}
OPERATIONS |= {
    "next_power_of_2": (next_power_of_2, [INTS]),
    "bit_length": (int.bit_length, [INTS]),
    "to_float": (float, [INTS]),
    "floor": (math.floor, [FLOATS]),
    "ceil": (math.ceil, [FLOATS]),
    "select": (lambda a, b, c: b if a else c, [INTS, [5], [6]]),
}


def function_of(name, operands, folder):
    """It takes a vector, whose registers are 2 to 4, and the operands. It returns the bits of the result."""
    manifest, count = Manifest(), len(operands)
    function, tree, plan = manifest.function("tuned"), manifest.tree("tuned"), manifest.plan("tuned")
    function["parameters"] += [function["parameters"][0] | {"name": letter} for letter in "abc"[:count]]
    tree["signature"] += [{"kind": type(values[0]).__name__} for values in operands]
    plan["code"] = [[name, *range(5, 5 + count)], ["constant", 0]]
    plan |= {"workspace": 6 + count, "result": {"kind": "int", "register": 5 + count}}
    tree |= {"target": "cpu:x86-64", "guards": [], "paths": [{"steps": [], "plan": plan}]}
    manifest |= {"functions": [function], "binaries": {}}
    return tw.load(manifest.write(folder / "operation.twb", b"")).tuned


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_python_s_value_or_refuses_the_call(name, tmp_path):
    meaning, operands = OPERATIONS[name]
    function, x = function_of(name, operands, tmp_path), np.zeros(1, np.float32)
    for values in itertools.product(*operands):
        try:
            wanted = meaning(*values)
        except (ArithmeticError, ValueError):
            wanted = None
        if isinstance(wanted, float):
            assert repr(struct.unpack("d", struct.pack("q", function(x, *values)))[0]) == repr(wanted), values
        elif wanted is not None and -(2**63) <= wanted < 2**63:
            assert function(x, *values) == wanted, values
        else:
            with pytest.raises(tw.LimitError):
                function(x, *values)
