"""Which entries of a tuning file `prepare` takes, and what it says of the others. Any other warning fails a test."""

import json
import re

import pytest
from tracing import SLOW, prepared_choices, ramp, slow_add

import tilewright as tw
from tilewright.cli import main
from tilewright.ops.core.registry import Operator
from tilewright.store import tuning as tuning_store

SPEC = tw.Spec((tw.Dim("n", max=16),), "float32")
WINNER = {"rounds": "0"}


def double(x):
    tw.choose("only", ("one",))
    slow_add(x, x, tw.choose("rounds", (SLOW, 0)))


def edited(body):
    """The same name, with other source."""

    def double(x):
        return body(x)

    return double


@pytest.fixture
def exported(cold_cache, tmp_path):
    """Tunes functions, and gives the target and a function that writes the entries, once for each set of changes."""

    def export(*functions):
        texts = [function.explain(ramp(8)) for function in functions]
        tuning_store.export(file := tmp_path / "tuning.json")
        document = json.loads(file.read_text())

        def write(*changes):
            entries = [entry | change for change in changes or [{}] for entry in document["results"]]
            file.write_text(json.dumps(document | {"results": entries}))
            return {"targets": re.search(r" on (\S+)", texts[0])[1], "tuning": file}

        return write

    return export


FAULTS = {
    "option": ({"winner": {"rounds": "7"}}, "rounds=7 is not offered, only 200000; 0"),
    "single option": ({"winner": {"only": "two", "rounds": "0"}}, "only=two is not offered"),
    "choice": ({"winner": {"rounds": "0", "laps": "1"}}, "no choice named 'laps'"),
    "target": ({"target": "cuda:80"}, "on cuda:80 .*: the target is cpu"),
    "signature": ({"signature": "(1-D float16)"}, r"the arguments are \(1-D float32\)"),
    "bucket": ({"bucket": [64]}, r"up to \(64,\): the specs allow no call in that bucket"),
    "rank of the bucket": ({"bucket": [8, 8]}, "no call in that bucket"),
    "impossible bucket": ({"bucket": [7]}, "must be powers of two"),
}


def test_an_entry_that_cannot_apply_is_named_with_the_reason(exported):
    write = exported(function := tw.function(double))
    assert prepared_choices(function, SPEC, **write()) == [("double", WINNER)]
    for change, reason in FAULTS.values():
        with pytest.warns(tw.TilewrightWarning, match=rf"(?s)tuning result.*double\(1-D float\d+\).*{reason}") as told:
            assert prepared_choices(function, SPEC, **write(change)) == []
        assert len(told) == 1


def test_an_edited_or_renamed_function_is_told_that_it_has_no_result(exported):
    write = exported(tw.function(double))
    with pytest.warns(tw.TilewrightWarning, match=r"double\(1-D float32\) .* tuned for other source code"):
        assert prepared_choices(tw.function(edited(double)), SPEC, **write()) == []
    with pytest.warns(tw.TilewrightWarning, match="have no result for <lambda>"):
        assert prepared_choices(tw.function(lambda x: double(x)), SPEC, **write()) == []


def test_the_rest_of_a_whole_cache_is_passed_over_in_silence(exported):
    write = exported(function := tw.function(double))
    others = {"name": "other"}, {"identity": "0" * 64}, {"target": "cuda:80"}, {"bucket": [64]}, {"signature": "()"}
    settings = write({}, *others)
    assert prepared_choices(function, SPEC, **settings) == [("double", WINNER)]
    assert prepared_choices(function.configured(rounds=0), SPEC, **settings) == []
    assert prepared_choices(tw.function(lambda x: x), SPEC, **settings) == []


def test_a_build_does_not_expect_a_result_for_every_function(exported, tmp_path):
    settings = exported(tw.function(double))()
    lines = "import tilewright as tw", "@tw.function", "def other(x):", "    return tw.choose('way', (1, 2))"
    (tmp_path / "other.py").write_text("\n".join([*lines, "other.prepare(tw.Spec((4,), 'float32'))"]))
    options = "-t", settings["targets"], "--tuning", settings["tuning"], "-o", tmp_path / "other.twb"
    assert main(list(map(str, ("build", tmp_path / "other.py", *options)))) == 0


@pytest.mark.parametrize("nested", [False, True])
def test_an_operators_results_outlive_its_source_and_are_not_shared_with_a_namesake(nested, exported):
    def operator(body):
        inner = tw.function(body)
        return Operator(lambda x: inner(x)) if nested else Operator(body)

    write = exported(operator(double))
    assert prepared_choices(operator(edited(double)), SPEC, **write()) == [("double", WINNER)]
    with pytest.warns(tw.TilewrightWarning, match="have no result for double"):
        assert prepared_choices(tw.function(edited(double)), SPEC, **write()) == []
    with pytest.warns(tw.TilewrightWarning, match="have no result for double"):
        assert prepared_choices(operator(edited(double)), SPEC, **write({"library": False})) == []
