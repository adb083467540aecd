"""What `tilewright inspect` shows first, and what only on request."""

import json
import re

import numpy as np
import pytest
import triton
import triton.language as tl
from abuse.manifests import RELEASED
from tracing import affine

import tilewright as tw
from tilewright import ops
from tilewright.cli import main


@pytest.fixture
def inspect(tmp_path, capsys):
    def inspect(function, *flags):
        tw.save(tmp_path / "saved.twb", [function])
        assert main(["inspect", str(tmp_path / "saved.twb"), *flags]) == 0
        return capsys.readouterr().out

    return inspect


def vector(name, **bounds):
    return tw.Spec((tw.Dim(name, **bounds),), "float32")


def test_it_opens_with_the_ranges_and_shows_guards_only_on_request(inspect):
    @tw.function
    def model(x, layers, count, scale=0.5):
        tw.require(x.shape[0] != 32, "not 32")
        return affine(affine(x, scale, count), 1, 1)

    layers = [{"weight": tw.Spec((4, 4), "float16", "any"), "bias": None}] * 30
    model.prepare(vector("n", min=16, max=2**20, multiple_of=16), layers, int, targets="cpu", strict=True)
    lines = [" ".join(line.split()) for line in inspect(model).splitlines()]
    assert lines[4:11] == [
        "prepared (strict): n is 16 to 1048576 in steps of 16",
        "x float32[n]",
        "layers[*]['weight'] (30) float16[4, 4], any strides",
        "layers[*]['bias'] (30) None",
        "count int",
        "scale 0.5",
        "workspace: at most 4.0 MiB",
    ]
    assert lines[-1].startswith("affine_kernel 1 - - ") and lines[-1].endswith("BLOCK=64") and len(lines) == 14
    in_full = inspect(model, "--guards")
    assert "refuses not 32" in in_full and "x.shape[0] == 32" in in_full and "layers[29]['bias']" in in_full


def test_it_shows_the_nesting_and_counts_the_plans_of_callees(inspect):
    @tw.function
    def octave(x):
        return affine(affine(x, int(triton.next_power_of_2(x.shape[0])), 0), 1, 0)

    @tw.function
    def pair(x, y):
        return octave(x), octave(y)

    model = tw.function(lambda x, y: pair(x, y)).prepare(vector("n", max=1024), vector("m", max=4), targets="cpu")
    text, report = inspect(model), json.loads(inspect(model, "--json"))
    (tree,), callees = report["functions"][0]["trees"], report["callees"]
    plans = sum(callee["plans"] for callee in callees.values())
    assert f"{plans + 1} plans ({plans} in nested calls)" in text
    assert re.search(rf"\n    calls pair: 1 plan in 1 tree\n      calls octave: {plans - 1} plans in \d tree", text)
    assert [callees[name]["name"] for name in tree["calls"]] == ["pair"]
    assert 4096 <= report["functions"][0]["ranges"][0]["workspace_bytes"] <= 4096 + 1024


def test_a_workspace_has_no_bound_if_a_dim_has_none(inspect):
    function = tw.function(lambda x: affine(affine(x, 1, 1), 1, 1)).prepare(vector("n"), targets="cpu")
    assert "n is 1 or more" in inspect(function) and "workspace: no bound" in inspect(function)


@triton.jit(do_not_specialize_on_alignment=["x"])
def centre_kernel(x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + tl.arange(0, BLOCK), values - tl.sum(values))


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942"])
def test_a_kernel_with_more_values_than_registers_shows_its_spills(inspect, target):
    function = tw.function(lambda x: centre_kernel[(1,)](x, x.shape[0], num_warps=16, maxnreg=64, waves_per_eu=8))
    for size in (1024, 2**16):
        function.prepare(tw.Spec((size,), "float32"), targets=target)
    found = {b["settings"].partition(",")[0]: b for b in json.loads(inspect(function, "--json"))["binaries"].values()}
    small, large = (found[f"BLOCK={size}"] for size in (1024, 2**16))
    assert small["spilled_bytes"] == 0 < large["spilled_bytes"] < 4096
    assert re.search(rf"centre_kernel +\d+ +{large['registers']} +{large['spilled_bytes']} ", inspect(function))


def test_a_kernel_of_the_language_shows_its_tiles(inspect):
    matrix = tw.Spec((64, 64), np.float32, own_memory=True)
    assert re.search(
        r"product_kernel .* \w+ 64x64", inspect(tw.function(lambda x: ops.mm(x, x)).prepare(matrix, targets="cpu"))
    )


def test_the_json_keeps_the_keys_of_the_first_release(capsys):
    assert main(["inspect", str(RELEASED), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    function, binary = report["functions"][0], next(iter(report["binaries"].values()))
    for entry, keys in (
        (report, "bytes format requires targets functions binaries"),
        (function, "name doc parameters trees"),
        (function["trees"][0], "target configuration signature plans guards refusals returns writes binaries"),
        (binary, "kernel target bytes threads registers shared_bytes scratch_bytes least_driver"),
    ):
        assert entry.keys() >= set(keys.split())
