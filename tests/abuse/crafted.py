"""Manifests that are made to take a reader far longer than their size suggests.

`PYTHONPATH=tests python -m abuse.crafted` times each at two sizes. The time for each megabyte should not grow.
"""

import time

from abuse.manifests import BINARIES, Manifest

from tilewright import _native
from tilewright.plan.expr import signed
from tilewright.store.bundle import seal

_FACTOR = 0x9E3779B97F4A7C15  # of `mix` in table.h
REFUSAL = {"type": "ValueError", "message": ""}


def key_with_hash(wanted):
    """Undoes `mix(0, key)`."""
    return signed((wanted ^ wanted >> 32) * pow(_FACTOR, -1, 2**64))


def _only(name):
    manifest = Manifest()
    manifest["functions"] = [manifest.function(name) | {"trees": [manifest.tree(name)]}]
    return manifest


def _callee(name, guards=(), paths=()):
    return {"id": name, "name": "f", "target": "t", "inputs": 3, "addresses": [], "guards": guards, "paths": paths}


def _guard(kind, **fields):
    return {"kind": kind, "text": "", "origin": "", "code": [], **fields}


def colliding_edges(count):
    """One guard of a callee, whose values all have one place in its table. Each entry adds to the same tree."""
    paths = [{"steps": [[0, key_with_hash(n << 32)]], "refusal": REFUSAL} for n in range(count)]
    manifest, guards = _only("tuned"), [_guard("int", result=2)]
    manifest["callees"] = [_callee("f", guards, paths[at : at + 16384]) for at in range(0, count, 16384)]
    return manifest


def many_variants(count, target="t"):
    """Each names a binary that has as many parameters as one may."""
    manifest = _only("add_into")
    launch = manifest.plan("add_into")["launches"][0]
    binary = manifest["binaries"][launch["variants"][0]["binary"]]
    pointer = {"type": "pointer", "operand": 0, "name": ""}
    manifest["binaries"] = {"b": binary | {"target": target, "parameters": [pointer] * 2048, "writes": [0] * 1024}}
    launch |= {
        "operands": launch["operands"][:1],
        "variants": [{"binary": "b", "needs": [0], "prepared": True}] * count,
    }
    paths = [{"steps": [], "plan": manifest.plan("add_into")}]
    manifest.tree("add_into").update(target=target, paths=paths)
    return manifest


def long_target(count):
    return many_variants(count, "t" * 16 * count)


def many_trees(count):
    manifest = _only("tuned")
    empty = manifest.tree("tuned") | {"guards": [], "paths": []}
    manifest.function("tuned")["trees"] = [
        empty | {"signature": [{"kind": "string", "value": f"{n}"}]} for n in range(count)
    ]
    return manifest


def chain_of_callees(count):
    manifest = _only("tuned")
    path = {"steps": [[0, 0]], "refusal": REFUSAL}
    calls = ([_guard("call", callee=str(n), arguments=[2])] for n in range(count))
    manifest["callees"] = [_callee("0"), *(_callee(str(n), guards, [path]) for n, guards in enumerate(calls, 1))]
    return manifest


def many_dims(count):
    manifest = _only("tuned")
    dims = [{"name": str(n), "min": 0, "max": None, "multiple_of": 1} for n in range(count)]
    signature = [{"kind": "list", "items": [{"kind": "int"}] * (count // 2)}]
    specs = [{"value": str(count - 1 - n)} for n in range(count // 2)]
    fields = {"configuration": "", "signature": signature, "dims": dims, "specs": specs, "strict": True, "tuned": False}
    manifest.function("tuned")["ranges"] = [fields]
    return manifest


CRAFTED = (colliding_edges, many_variants, long_target, many_trees, chain_of_callees, many_dims)

if __name__ == "__main__":
    for make in CRAFTED:
        for count in (25_000, 100_000):
            content, start = seal(make(count).text(), BINARIES), time.process_time()
            _native.Bundle.read(content)
            seconds, size = time.process_time() - start, len(content) / 1e6
            print(f"{make.__name__:18} {size:5.1f} MB {seconds / size * 1e3:7.1f} ms/MB")
