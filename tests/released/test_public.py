"""The public names and the C ABI are promises, so no change to them may pass unseen."""

import subprocess
from pathlib import Path

from programs import PREFIX, STRICT, run
from released import public

ABI = Path(__file__).with_name("abi.c")


def test_the_public_names_and_signatures_are_the_pinned_ones():
    found, pinned = set(public.lines()), set(public.PINNED.read_text().splitlines())
    changes = sorted([*(f"{line}  (gone)" for line in pinned - found), *(f"{line}  (new)" for line in found - pinned)])
    assert not changes, "\n".join([*changes, "If this is meant, run: python tests/released/public.py"])


def test_the_c_abi_is_the_released_one():
    run("cc", "-std=c11", *STRICT, "-fsyntax-only", ABI)


def test_a_changed_constant_field_or_parameter_would_be_caught(tmp_path):
    text = (PREFIX / "include" / "tilewright.h").read_text()
    for right, wrong in (
        ("TW_LIST = 10", "TW_LIST = 12"),
        ("uint16_t flags", "int16_t flags"),
        ("size_t count", "int count"),
    ):
        text = text.replace(right, wrong)
    (tmp_path / "tilewright.h").write_text(text)
    done = subprocess.run(
        ["cc", "-std=c11", f"-I{tmp_path}", *STRICT, "-fsyntax-only", ABI], capture_output=True, text=True
    )
    failed = "".join(line for line in done.stderr.splitlines() if "error" in line)
    assert all(name in failed for name in ("TW_LIST", "flags", "tw_call")), done.stderr
