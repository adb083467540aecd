"""Tuning results that the first release exported must apply for good. tuned_source.py says what they are for."""

import hashlib
import json
import platform
from pathlib import Path

import numpy as np
import pytest
from released import tuned_source as source
from tracing import prepared_choices, reloaded

import tilewright as tw
from tilewright import ops

EXPORTED = Path(__file__).with_name("exported_tuning.json")
ENTRIES = json.loads(EXPORTED.read_text())["results"]
CPU = "cpu:x86-64"


def written(folder, entries):
    (folder / "tuning.json").write_text(json.dumps({"tilewright_tuning": 1, "results": entries}))
    return folder / "tuning.json"


def entry(name, target):
    (found,) = (entry for entry in ENTRIES if (entry["name"], entry["target"]) == (name, target))
    return found


def test_the_file_has_not_been_written_again():
    assert hashlib.sha256(EXPORTED.read_bytes()).hexdigest()[:16] == "3199186e5037b642"


@pytest.mark.parametrize("name", source.OPERATORS)
def test_an_operators_winner_applies(name):
    caller = tw.function(lambda *args: getattr(ops, name)(*args))
    taken = prepared_choices(caller, *source.OPERATORS[name], targets="cuda:90", tuning=EXPORTED)
    assert taken == [(name, entry(name, "cuda:90")["winner"])]


def test_an_operators_winner_that_is_no_longer_offered_is_skipped_with_a_warning(tmp_path):
    file = written(tmp_path, [entry("mm", "cuda:90") | {"winner": {"tiles": "48x48x48"}}])
    with pytest.warns(tw.TilewrightWarning, match=r"for mm\(2-D float16.* is skipped: .*48x48x48 is not offered"):
        assert prepared_choices(ops.mm, *source.OPERATORS["mm"], targets="cuda:90", tuning=file) == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the results are for x86-64")
def test_the_winners_of_users_functions_and_kernels_apply_and_run(tmp_path):
    x = np.zeros(3, np.float32)
    for function in (source.plain, source.calls_an_operator, source.calls_kernels):
        function.prepare(*source.FUNCTIONS[function], targets=CPU, tuning=EXPORTED)
        assert reloaded(tmp_path, function)(x) == 2
    assert x.tolist() == [2, 8, 2]  # by default it would be 4, 16 and 1


def test_an_operator_and_a_users_function_of_the_same_name_keep_their_own_results(tmp_path):
    theirs, ours, specs = entry("bmm", CPU) | {"target": "cuda:90"}, entry("bmm", "cuda:90"), source.OPERATORS["bmm"]
    assert theirs["signature"] == ours["signature"] and theirs["bucket"] == ours["bucket"]
    file = written(tmp_path, [theirs, ours])
    assert prepared_choices(source.bmm, *specs, targets="cuda:90", tuning=file) == [("bmm", theirs["winner"])]
    assert prepared_choices(ops.bmm, *specs, targets="cuda:90", tuning=file) == [("bmm", ours["winner"])]

    @tw.function
    def bmm(a, b, allow_tf32=False, out=None):
        return tw.choose("tiles", ("1x1x1", ours["winner"]["tiles"]))

    for function, others in ((bmm, ours), (ops.bmm, theirs)):
        with pytest.warns(tw.TilewrightWarning, match="have no result for bmm"):
            assert prepared_choices(function, *specs, targets="cuda:90", tuning=written(tmp_path, [others])) == []


def test_among_namesakes_the_same_source_wins_and_otherwise_there_is_a_warning(tmp_path):
    def choices(function):
        own = entry(function.__name__, CPU)
        file = written(tmp_path, [own | {"identity": "0" * 64, "winner": {"way": "1"}}, own])
        return prepared_choices(function, *source.FUNCTIONS[function], targets=CPU, tuning=file)

    assert choices(source.plain) == [("plain", {"way": "2"})]
    with pytest.warns(tw.TilewrightWarning, match="several results for calls_an_operator.* way=1 is taken"):
        assert choices(source.calls_an_operator) == [("calls_an_operator", {"way": "1"})]
