import re
import runpy
from pathlib import Path

from tilewright import ops

DOCS = Path(__file__).parents[2] / "docs"


def test_the_reference_is_current():
    made = runpy.run_path(str(DOCS / "make_reference.py"))["page"]()
    assert (DOCS / "reference.md").read_text() == made, "run python docs/make_reference.py"


def test_the_reference_describes_every_operator():
    assert sorted(re.findall(r"^### (\w+)", (DOCS / "reference.md").read_text(), re.MULTILINE)) == ops.__all__
    assert [name for name in ops.__all__ if not getattr(ops, name).__doc__] == []
