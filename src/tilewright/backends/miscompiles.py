"""Looks for a fault of ptxas 12.8 and 12.9 in Hopper's machine code, which would give wrong values with no error.

Where two products in a loop both take their left operand from registers, and the first one's is the same on every turn,
those versions may put the second operand into the first one's registers.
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
