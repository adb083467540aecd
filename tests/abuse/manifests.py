"""The released bundle, taken apart so that tests can change it behind right checksums."""

import json
from pathlib import Path

from tilewright import _native
from tilewright.store.bundle import seal

RELEASED = Path(__file__).parents[1] / "released" / "format1.twb"
TEXT, BINARIES = _native.sections(RELEASED.read_bytes())


class Manifest(dict):
    def __init__(self):
        super().__init__(json.loads(TEXT))

    def function(self, name):
        return next(function for function in self["functions"] if function["name"] == name)

    def tree(self, name):
        """Its first, which is for the CPU if any is."""
        return self.function(name)["trees"][0]

    def plan(self, name):
        return next(path["plan"] for path in self.tree(name)["paths"] if "plan" in path)

    def text(self):
        return json.dumps(self, separators=(",", ":")).encode()

    def write(self, path, binaries=BINARIES):
        path.write_bytes(seal(self.text(), binaries))
        return path


def with_larger_tiles(folder):
    """A copy of the bundle, beside the second file that the scenario `leaving` needs."""
    for binary in (manifest := Manifest())["binaries"].values():
        binary["shared_bytes"] *= 4
    manifest.write(folder / "ops.twb.larger")
    return Manifest().write(folder / "ops.twb")
