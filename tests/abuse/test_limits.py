"""Input that is vast, or made to cost far more than its size, is read or refused under a cap on memory."""

import os
import sys

import numpy as np
import pytest
from abuse import crafted
from abuse.manifests import BINARIES, RELEASED, TEXT, Manifest
from programs import run

import tilewright as tw
from tilewright import _native
from tilewright.cli import main
from tilewright.store.bundle import seal

CAPPED = """
import resource, sys
import tilewright as tw

load = tw.load
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200 * 2**20,) * 2)
try:
    print(eval(sys.argv[1], {"load": load, "path": sys.argv[2]}))
except (tw.Error, MemoryError) as error:
    print(f"{type(error).__name__}: {error}")
"""


def capped(path, expression="len(list(load(path)))"):
    """Its value or its error, in a process that may take 200 MiB more."""
    return run(sys.executable, "-c", CAPPED, expression, path).strip()


def nested(form, depth):
    return nested({"kind": "list", "items": [form]}, depth - 1) if depth else form


CPU = _native.Session(1, 0, 0).target
NONE = {"kind": "none"}
LIMITS = {
    "parameters": (lambda m: m.function("add_into")["parameters"], 1024),
    "paths": (lambda m: m.tree("add_into")["paths"], 16384),
    "steps": (lambda m: m.tree("add_into")["paths"][0]["steps"], 65536),
    "launches": (lambda m: m.plan("add_into")["launches"], 16384),
    "buffers": (lambda m: m.plan("add_many")["buffers"], 65536),
    "operands": (lambda m: m.plan("add_into")["launches"][0]["operands"], 1024),
    "binary-parameters": (lambda m: next(iter(m["binaries"].values()))["parameters"], 2048),
}


@pytest.mark.parametrize("name", LIMITS)
def test_one_item_past_a_stated_limit_is_refused_before_any_is_read(name, tmp_path):
    find, limit = LIMITS[name]
    find(manifest := Manifest())[:] = [0] * (limit + 1)
    with pytest.raises(tw.BundleError, match=f"more than {limit} {name.rpartition('-')[2]}"):
        tw.load(manifest.write(tmp_path / "past.twb"))


def test_values_that_nest_or_branch_past_their_limits_are_refused(tmp_path):
    wide = {"kind": "list", "items": [{"kind": "list", "items": [NONE] * 256}] * 256}
    for form, in_result, in_signature in ((nested(NONE, 17), "malformed", "16 deep"), (wide, "more than", "65536")):
        (manifest := Manifest()).plan("describe")["result"] = form
        with pytest.raises(tw.BundleError, match=in_result):
            tw.load(manifest.write(tmp_path / "result.twb"))
        (manifest := Manifest()).tree("describe")["signature"][1] = form
        with pytest.raises(tw.BundleError, match=in_signature):
            tw.load(manifest.write(tmp_path / "signature.twb"))


def test_plans_count_towards_their_limit_over_all_trees(tmp_path):
    for tree in (manifest := Manifest()).function("add_into")["trees"]:
        tree["paths"] = [{"steps": [], "refusal": {"type": "", "message": ""}}] * 6000
    with pytest.raises(tw.BundleError, match="limit of 16384 plans"):
        tw.load(manifest.write(tmp_path / "plans.twb"))


def test_a_vast_file_is_refused_by_its_header(tmp_path):
    path = tmp_path / "vast.twb"
    path.write_bytes(RELEASED.read_bytes()[:24] + (2**31 + 1).to_bytes(8, "little"))
    os.truncate(path, 32 + len(TEXT) + 2**31 + 1)
    assert "past the limit" in capped(path)


def test_a_vast_list_is_refused_before_it_is_stored(tmp_path):
    (tmp_path / "list.twb").write_bytes(seal(TEXT.replace(b'"code":[', b'"code":[' + b"[]," * 8_000_000, 1), BINARIES))
    assert "more than 1048576 items" in capped(tmp_path / "list.twb")


def test_running_out_of_memory_while_parsing_is_an_error(tmp_path):
    note = b",".join([b"[" + b"0," * 1_000_000 + b"0]"] * 16)
    (tmp_path / "full.twb").write_bytes(seal(b'{"note":[' + note + b"]," + TEXT[1:], BINARIES))
    assert capped(tmp_path / "full.twb").startswith("MemoryError")


def test_entries_for_one_binary_share_its_bytes_and_may_not_overlap_another(tmp_path):
    manifest, section = Manifest(), BINARIES + bytes(2**20 + 1000)
    entry = next(iter(manifest["binaries"].values())) | {"offset": len(BINARIES), "size": 2**20}
    manifest["binaries"] |= {str(n): entry | {"symbol": f"k{n}"} for n in range(1000)}
    assert capped(manifest.write(tmp_path / "same.twb", section)) == str(len(manifest["functions"]))
    for order in (range(1000), range(999, -1, -1)):
        manifest["binaries"] |= {f"{n}": entry | {"offset": len(BINARIES) + shift} for n, shift in enumerate(order)}
        assert "two binaries overlap" in capped(manifest.write(tmp_path / "shifted.twb", section))


def test_a_vast_name_is_not_copied_into_every_tree(tmp_path):
    function = (manifest := Manifest()).function("tuned")
    function["parameters"][0]["name"] = "x" * 2**20
    function["trees"] = [function["trees"][0] | {"target": f"t{n}"} for n in range(1000)]
    assert "name is longer than 1024 bytes" in capped(manifest.write(tmp_path / "name.twb"))


@pytest.mark.parametrize("make", crafted.CRAFTED)
def test_manifests_that_are_made_to_be_slow_are_read_and_shown(make, tmp_path, capsys):
    path = make(2000).write(tmp_path / "crafted.twb")
    assert len(list(tw.load(path))) == 1
    assert main(["inspect", str(path), "--guards"]) == 0 and "1 function" in capsys.readouterr().out


def test_a_guard_whose_values_collide_in_its_table_still_finds_each(tmp_path):
    keys = [crafted.key_with_hash(n << 32) for n in range(300)]
    tree = (manifest := Manifest()).tree("tuned")
    tree["target"], tree["signature"] = CPU, [{"kind": "tuple", "items": [{"kind": "int"}, *tree["signature"]]}]
    tree["guards"] = [{"kind": "int", "text": "", "origin": "", "code": [], "result": 2}]
    tree["paths"] = [{"steps": [[0, key]], "refusal": {"type": "ValueError", "message": f"<{key}>"}} for key in keys]
    function = tw.load(manifest.write(tmp_path / "colliding.twb")).tuned
    for key in keys:
        with pytest.raises(tw.RefusedError, match=f"<{key}>"):
            function((key, np.zeros(1, "float32")))


def test_a_callee_that_calls_itself_ends_in_an_error(tmp_path, capsys):
    manifest = crafted.chain_of_callees(1)
    tree = manifest.tree("tuned")
    for entry in (tree, *manifest["callees"]):
        entry["target"] = CPU
    manifest["callees"][1]["id"] = "0"
    tree |= {key: manifest["callees"][1][key] for key in ("guards", "paths")}
    path = manifest.write(tmp_path / "cycle.twb")
    with pytest.raises(tw.LimitError, match="too many or too deep"):
        tw.load(path).tuned(np.zeros(1, "float32"))
    assert main(["inspect", str(path)]) == 0 and "calls f, as above" in capsys.readouterr().out


def test_arguments_that_repeat_one_list_are_refused_before_they_are_expanded():
    assert "count has more than 65536 values" in capped(RELEASED, "load(path).describe(0, [[0] * 60000] * 60000, 0)")


def test_a_list_that_holds_itself_is_refused():
    (cycle := []).extend([cycle, cycle])
    with pytest.raises(tw.ArgumentError, match="count nests more than 16 deep"):
        tw.load(RELEASED).describe(np.zeros((1, 1), "float32"), cycle, 0)


def test_a_default_cannot_be_a_tensor(tmp_path):
    tensor = {"kind": "tensor", "dtype": "float32", "rank": 1}
    for default in (tensor, nested(tensor, 2)):
        (manifest := Manifest()).function("add_into")["parameters"][2]["default"] = default
        with pytest.raises(tw.BundleError, match="a default is a tensor"):
            tw.load(manifest.write(tmp_path / "default.twb"))


def test_two_parameters_cannot_share_a_name(tmp_path):
    (manifest := Manifest()).function("add_into")["parameters"][1]["name"] = "x"
    with pytest.raises(tw.BundleError, match="two parameters are named 'x'"):
        tw.load(manifest.write(tmp_path / "twice.twb"))


@pytest.mark.parametrize("tail", [b"\0", b"\0more", b"{}"])
def test_only_white_space_may_follow_the_manifest(tail, tmp_path):
    (tmp_path / "tail.twb").write_bytes(seal(TEXT + tail, BINARIES))
    with pytest.raises(tw.BundleError, match="invalid manifest"):
        tw.load(tmp_path / "tail.twb")


def test_the_commands_ignore_unknown_fields_at_every_level(tmp_path, capsys):
    def annotate(node):
        for child in list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else ():
            annotate(child)
        if isinstance(node, dict) and node is not manifest["binaries"]:
            node["later"] = [1]

    annotate(manifest := Manifest())
    for path in (manifest.write(tmp_path / "later.twb"), RELEASED):
        assert main(["merge", str(path), "-q", f"--output={tmp_path / path.name}", "--prefix=ops"]) == 0
    assert (tmp_path / "later.h").read_text() == (tmp_path / "format1.h").read_text()
