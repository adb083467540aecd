"""Bundles that hold weights."""

import json
import os
import struct

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright import _native, cli
from tilewright.store.bundle import Contents, seal

pytestmark = pytest.mark.usefixtures("untuned")
ROWS = 40_000  # so that the table takes more than one checksum
TOKENS = tw.Spec((tw.Dim("n", max=8),), "int64")


class Tied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.table = nn.Parameter(torch.randn(ROWS, 32, generator=torch.Generator().manual_seed(seed)), False)
        self.register_buffer("row", self.table[5, 1:].detach())
        self.register_buffer("spare", torch.ones(ROWS, 32))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, tokens):
        self.calls.add_(1)
        return self.table[tokens][:, 1:] * self.row + self.spare.shape[1] + self.calls


def expected(model, tokens, calls):
    return model.table[tokens][:, 1:] * model.row + 32 + calls


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.twb"
    tw.save(path, [tw.function(Tied()).prepare(TOKENS, targets=["cpu", "cuda:90"], strict=True)])
    return path


def test_shared_memory_is_stored_once_and_unused_memory_not_at_all(saved):
    assert sum(constant.size for constant in Contents.read(saved).constants.values()) == ROWS * 32 * 4 + 4


def test_each_loaded_bundle_has_its_own_state_and_never_writes_to_the_file(saved):
    before, tokens, model = saved.read_bytes(), torch.tensor([7, ROWS - 1]), Tied()
    first, second = tw.load(saved).forward, tw.call.Bundle(before).forward
    for function, calls in (first, 1), (first, 2), (second, 1):
        np.testing.assert_allclose(function(tokens.numpy()), expected(model, tokens, calls), rtol=1e-6)
    assert saved.read_bytes() == before
    with pytest.raises(tw.ArgumentError, match="too many"):
        first(tokens, None)
    with pytest.raises(tw.NoPlanError, match="at most 8"):
        first(np.zeros(9, np.int64))


def test_the_plans_of_calls_are_saved_with_the_weights_of_their_device(device, tmp_path):
    model, tokens = Tied().to(device.name), torch.tensor([3, 1], device=device.name)
    function = tw.function(model)
    function(tokens)
    model.table.mul_(2)
    tw.save(tmp_path / "model.twb", [function])
    torch.testing.assert_close(tw.load(tmp_path / "model.twb").forward(tokens), expected(model, tokens, 2))


def test_replacing_the_file_disturbs_nothing_and_writing_into_it_is_noticed(saved, tmp_path):
    path, tokens = tmp_path / "model.twb", torch.tensor([ROWS - 1])
    path.write_bytes(saved.read_bytes())
    old = tw.load(path)
    tw.save(path, [tw.function(Tied(1)).prepare(TOKENS, targets="cpu")])
    new, unused = tw.load(path), tw.load(path)
    torch.testing.assert_close(old.forward(tokens), expected(Tied(), tokens, 1))
    torch.testing.assert_close(new.forward(tokens), expected(Tied(1), tokens, 1))
    os.truncate(path, 100)
    with pytest.raises(tw.BundleError, match="written since it was opened"):
        unused.forward(tokens)


@pytest.mark.parametrize("at", [-1, -9, -300, -(ROWS * 100)])
def test_a_damaged_or_missing_byte_is_refused(at, saved, tmp_path):
    content = bytearray(saved.read_bytes())
    content[at] ^= 1
    for damaged, cause in (content, "constants do not match"), (content[:at], "truncated"):
        (tmp_path / "bad.twb").write_bytes(damaged)
        with pytest.raises(tw.BundleError, match=cause):
            tw.load(tmp_path / "bad.twb")


@pytest.mark.parametrize(
    "change",
    [{"offset": 4}, {"shape": [ROWS + 1, 32]}, {"strides": [-32, 1]}, {"strides": [2**46, 1]}, {"constant": "other"}],
)
def test_a_tensor_cannot_reach_outside_its_constant(change, saved):
    text, binaries = _native.sections(saved.read_bytes())
    manifest = json.loads(text)
    next(entry for entry in manifest["functions"][0]["captured"] if entry["name"] == "self.table").update(change)
    with pytest.raises(tw.BundleError, match="outside its constant|not there"):
        _native.check_front(seal(json.dumps(manifest).encode(), binaries, 2))


def test_merging_shares_equal_weights_and_refuses_others(saved, tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("same.twb", "other.twb", "both.twb")]
    for seed in 0, 1:
        tw.save(paths[seed], [tw.function(Tied(seed)).prepare(TOKENS, targets="cuda:80")])
    assert cli.main(["merge", str(saved), paths[0], "-o", paths[2]]) == 0
    assert os.path.getsize(paths[2]) < 1.2 * saved.stat().st_size
    assert "const DLTensor* tokens,\n    void* stream" in (tmp_path / "both.h").read_text()
    torch.testing.assert_close(tw.load(paths[2]).forward(torch.tensor([2])), expected(Tied(), torch.tensor([2]), 1))
    assert cli.main(["inspect", paths[2]]) == 0 and "forward(tokens)\n  holds 4 tensors" in capsys.readouterr().out
    assert cli.main(["merge", str(saved), paths[1], "-o", paths[2]]) == 1
    assert "different weights" in capsys.readouterr().err


def test_a_function_that_returns_a_weight_is_not_saved_and_one_without_weights_keeps_format_1(tmp_path):
    weight = torch.ones(4)
    with pytest.raises(tw.ArgumentError, match="returns weight.*clone"):
        tw.save(tmp_path / "a.twb", [tw.function(lambda x: weight[1:]).prepare(TOKENS, targets="cpu")])
    tw.save(tmp_path / "a.twb", [tw.function(lambda x: x[1:] if x.ndim else weight).prepare(TOKENS, targets="cpu")])
    assert struct.unpack_from("<I", (tmp_path / "a.twb").read_bytes(), 8) == (1,)
