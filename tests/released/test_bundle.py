"""A bundle of format 1, as the first release wrote it, must run for good. source.py says what is in it."""

import hashlib
import json
import platform

import numpy as np
import pytest
from abuse.manifests import RELEASED
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright.cli import main

X, Y = np.arange(2500, dtype=np.float32), np.full(2500, 0.5, np.float32)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle's CPU code is for x86-64")


def test_the_file_has_not_been_built_again():
    assert hashlib.sha256(RELEASED.read_bytes()).hexdigest()[:16] == "7f94f73a3381c5a5"


@on_x86
def test_its_kernels_run_with_results_temporaries_and_a_configuration():
    bundle, out = tw.load(RELEASED), np.zeros_like(X)
    assert bundle.add_into(X, Y, out=out) is out and bundle.add_into.__doc__ == "Adds two vectors."
    assert_array_equal(out, X + Y)
    for size in (0, 1, 2500):
        assert_array_equal(bundle.add_many(X[:size], Y[:size]), X[:size] + 1)
    assert_array_equal(bundle.add_many.configured(more=2)(X, Y), X + 1.5)


@on_x86
def test_its_numbers_containers_views_and_defaults_come_back():
    matrix = X.reshape(50, 50)[:6, ::2]
    found = tw.load(RELEASED).describe(matrix, -3, {"flag": True, "size": 2**40})
    assert found["numbers"] == ((6 * -3 - 7) // 3, -3 % 5, -3 << 2, 0.5 * 6 / 4)
    assert found["rest"] == [True, "é", tw.float32, None, 2**41]
    assert_array_equal(found["row"], matrix[-1])
    assert np.shares_memory(found["row"], X)


@on_x86
def test_it_refuses_as_its_host_code_did_and_names_a_guard_that_fails():
    bundle = tw.load(RELEASED)
    with pytest.raises(tw.RefusedError, match="sizes differ"):
        bundle.add_into(X, Y, X[1:])
    with pytest.raises(tw.NoPlanError, match=r"needs x.shape\[0\] == y.shape\[0\] \(source.py:24\)"):
        bundle.add_many(X, Y[1:])


def test_the_commands_read_it_and_write_it_again_unchanged(tmp_path, capsys):
    assert main(["inspect", str(RELEASED), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["targets"] == ["cpu:x86-64", "cuda:90", "hip:gfx942"]
    assert main(["merge", str(RELEASED), "-o", str(tmp_path / "ops.twb")]) == 0
    assert (tmp_path / "ops.twb").read_bytes() == RELEASED.read_bytes()
