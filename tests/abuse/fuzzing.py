"""Fuzzes the runtime with clang's libFuzzer: `PYTHONPATH=tests python -m abuse.fuzzing SECONDS FOLDER`.

FOLDER keeps the corpus and any failing input. CI runs the same harness on `seeds`, with the default compiler.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from abuse.manifests import Manifest
from abuse.sanitizers import CHECKS, HERE, Build, launcher
from tracing import affine

import tilewright as tw
from tilewright import _native
from tilewright.jit.saving import contents_of

HARNESS = HERE / "fuzz.cpp"
UNARY = "next_power_of_2 bit_length to_float floor ceil".split()
BINARY = """add sub mul floordiv mod min max bit_and bit_or bit_xor shift_left shift_right eq lt bucket
    fadd fsub fmul fdiv fpow feq flt""".split()


def _alone(name):
    """One function for one target, so that few changes are wasted. Its binaries lie in the harness's 1,024 bytes."""
    manifest = Manifest()
    function = manifest.function(name)
    function["trees"] = [tree for tree in function["trees"] if tree["target"] == function["trees"][0]["target"]]
    used = [(key, entry) for key, entry in manifest["binaries"].items() if key in str(function)]
    manifest["binaries"] = {key: entry | {"offset": 64 * n, "size": 64} for n, (key, entry) in enumerate(used)}
    manifest["functions"] = [function]
    return manifest


@tw.function
def inner(x):
    tw.require(x.shape[0] != 3, "not three")
    return (affine(x, 2, 0)[1:], x.shape[0]) if x.shape[0] > 16 else (x, 0)


@tw.function
def middle(x, y):
    return inner(affine(inner(x)[0], 1, 1))[0], affine(y, 1, 1)


def nested(x, y, z):
    """It has call steps two deep, with launches among them, and results of several forms."""
    first, second = middle(x, y)
    return affine(second, 1, inner(z)[1]), first


def describe(x, count, options, scale):
    return affine(x, scale, count + options["size"])


WEIGHTS = np.zeros((2, 32), np.float32)  # the harness has 256 bytes of constants


def add_into(x, y, out):
    """It reads values, with a buffer that outlasts that, and captures a tensor."""
    doubled, count = affine(x, 2, 0), y[0].to(tw.int64).item()
    return affine(doubled[:count], 1, count) if count else affine(x[:1], 1, 1, WEIGHTS) is None


def _prepared(body, *specs, **options):
    """What the released bundle lacks. The harness knows a function's arguments by its name."""
    manifest = Manifest()
    packed = contents_of([tw.function(body).prepare(*specs, targets="cuda:90", **options)]).pack()
    manifest |= json.loads(_native.sections(packed)[0])
    for n, entry in enumerate(manifest["binaries"].values()):
        entry |= {"offset": 64 * n, "size": 64}
    return manifest


def seeds(folder):
    manifests = {function["name"]: _alone(function["name"]) for function in Manifest()["functions"]}
    code = manifests.setdefault("operations", _alone("describe")).plan("describe")["code"]
    code += [*([name, 1] for name in UNARY), *([name, 7, 3] for name in BINARY), ["select", 7, 8, 9]]
    manifests["calls"] = _prepared(nested, *(tw.Spec((tw.Dim(name, max=2**20),), "float32") for name in "xyz"))
    matrix = tw.Spec((tw.Dim("n", 0, 2**20, 2), "n"), "float32", ("pitch", 1), own_memory=True)
    manifests["strict"] = _prepared(describe, matrix, tw.Dim("count"), {"flag": True, "size": int}, 0.5, strict=True)
    manifests["reads"] = _prepared(add_into, *(tw.Spec((tw.Dim(name, max=2**20),), "float32") for name in "xyz"))
    folder.mkdir(parents=True, exist_ok=True)
    for name, manifest in manifests.items():
        (folder / f"{name}.json").write_bytes(manifest.text())
    return [folder / f"{name}.json" for name in manifests]


if __name__ == "__main__":
    seconds, folder = int(sys.argv[1]), Path(sys.argv[2])
    seeds(folder / "corpus")
    os.environ.setdefault("TILEWRIGHT_TEST_CACHE", str(folder))
    build = Build(f"-O1 -g1 {CHECKS} -fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS", "clang++")
    program = build.program(HARNESS, "-fsanitize=fuzzer", "-DWITH_LIBFUZZER")
    limits = [
        f"-max_total_time={seconds}",
        "-max_len=16384",
        "-timeout=10",
        "-malloc_limit_mb=256",
        "-rss_limit_mb=2048",
    ]
    command = [*launcher(), str(program), *limits, f"-artifact_prefix={folder}/", str(folder / "corpus")]
    os.execvp(command[0], command)
