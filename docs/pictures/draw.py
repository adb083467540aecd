"""Draws the tutorial's pictures again, by running its Python blocks in this folder."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

folder = Path(__file__).resolve().parent
blocks = re.findall(r"^```python\n(.*?)^```", (folder.parent / "tutorial.md").read_text(), re.DOTALL | re.MULTILINE)
with tempfile.NamedTemporaryFile("w", suffix=".py") as script:  # a kernel's source must be in a file
    print(*blocks, sep="\n\n", file=script, flush=True)
    sys.exit(subprocess.run([sys.executable, script.name], cwd=folder).returncode)
