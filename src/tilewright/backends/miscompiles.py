"""Looks for two faults of NVIDIA's toolchain in Triton 3.6, which would give wrong values with no error.

Where two products in a loop both take their left operand from registers, and the first one's is the same on every turn,
ptxas 12.8 and 12.9 may put the second operand into the first one's registers.

Four threads share each row of an `mma.sync` operand, and Triton gives each `kWidth` neighbours, more of them for values
that were unpacked from narrow ones. If the row is too short for that, some of it is counted twice and the rest dropped.
"""

from __future__ import annotations

import re
import subprocess
import tempfile

from .triton_compat import settings

_FROM_REGISTERS = re.compile(r"wgmma\.mma_async[^;{]*\{[^}]*\}, *\{")
_PRODUCT = re.compile(r"GMMA\S* R\d+, R(\d+)")
_WRITE = re.compile(r"\*/\s+(?:@\S+ )?\S+ (?:U?P\w+, )?R(\d+)")
_BRANCH = re.compile(r"BRA.*`\((\S+)\)")
_DOT = re.compile(r"tt\.dot .*?: tensor<(?:\d+x)+?(\d+)x[a-z]\w*, #ttg\.dot_op<\{opIdx = 0, [^}]*kWidth = (\d+)")


def repeats_part_of_a_product(ttgir: str) -> bool:
    """Returns whether a product's depth is less than four threads take."""
    return any(int(depth) < 4 * int(width) for depth, width in _DOT.findall(ttgir))


def _is_overwritten(loop: list[str]) -> bool:
    """Returns whether a loop writes over an operand that it got from outside. Each takes four aligned registers."""
    written, inherited = set(), set()
    for line in loop:
        if product := _PRODUCT.search(line):
            if (operand := int(product[1]) // 4) not in written:
                inherited.add(operand)
            elif operand in inherited:
                return True
        elif write := _WRITE.search(line):
            written.add(int(write[1]) // 4)
    return False


def overwrites_an_operand(ptx: str, cubin: bytes) -> bool:
    """Returns whether a cubin has the fault. Only one whose PTX has two such products is disassembled."""
    if sum(bool(_FROM_REGISTERS.search(group)) for group in ptx.split("wgmma.commit_group")) < 2:
        return False
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [settings.nvdisasm(), "--print-code", "--no-dataflow", file.name]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    # A wait for a barrier is placed after the code, and branches back into it without being a loop around it.
    end = max(at for at, line in enumerate(lines) if " EXIT" in line)
    labels = {line.rstrip(":"): at for at, line in enumerate(lines) if line.startswith(".L")}
    branches = ((at, _BRANCH.search(line)) for at, line in enumerate(lines[:end]))
    return any(_is_overwritten(lines[labels[branch[1]] : at]) for at, branch in branches if branch)
