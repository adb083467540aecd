"""Tuning on real devices. Candidates differ a thousandfold in their work, so noise cannot change a winner."""

import re

import numpy as np
import pytest
import triton
import triton.language as tl
from tracing import SLOW, affine, counted, ramp, reloaded, slow_add

import tilewright as tw
from tilewright.store import tuning as tuning_store
from tilewright.tune import bench, sandbox

pytestmark = pytest.mark.usefixtures("cold_cache")


@pytest.fixture
def tunings(monkeypatch, capsys):
    """Gives the names of what has been tuned since it was last asked, with the number of candidates of each."""
    monkeypatch.setenv("TILEWRIGHT_LOG", "1")
    return lambda: [(name, int(n)) for name, n in re.findall(r"tune (\S+) .* wins of (\d+)", capsys.readouterr().err)]


def accumulate(out, x, atomic=False):
    rounds = tw.choose("rounds", (SLOW, 0, 2 * SLOW))
    slow_add(out, x, rounds, ATOMIC=atomic)
    return rounds


@pytest.mark.parametrize("atomic", [False, True])
def test_an_in_place_update_that_is_tuned_on_its_first_call_is_applied_once(atomic, device):
    out = device.put(ramp(50))
    assert tw.function(accumulate)(out, device.put(ramp(50)), atomic) == 0
    assert np.array_equal(device.get(out), ramp(50) * 2)


def test_trials_keep_aliases_and_never_write_to_the_callers_memory(device, monkeypatch):
    @tw.function
    def body(first, second, source):
        affine(source, 1, 1, out=source)
        return nested(first, second, source)

    @tw.function
    def nested(first, second, source):
        # These agree only if `first` and `second` are the same memory.
        rounds = tw.choose("rounds", (SLOW, 0))
        slow_add(first, source, rounds)
        slow_add(second, first if rounds else second, 0)
        return rounds

    memory, intact = device.put(ramp(60)), []
    time = bench.DeviceBench.time
    monkeypatch.setattr(
        bench.DeviceBench, "time", lambda *args: (time(*args), intact.append(memory.tolist() == list(range(60))))[0]
    )
    assert body(memory[5:25], memory[5:25], memory[30:50]) == 0
    expected = ramp(60)
    expected[30:50] += 1
    expected[5:25] = (expected[5:25] + expected[30:50]) * 2
    assert intact and all(intact) and np.array_equal(device.get(memory), expected)


def test_a_candidate_that_disagrees_is_dropped_with_a_warning(device):
    @tw.function
    def body(x):
        how = tw.choose("how", ("slow", "wrong", "transposed", "clobbering", "padded"))
        if how == "padded":
            return how, tw.empty((4, 8))[:, :4].copy_(x)
        if how == "clobbering":
            return how, (affine(x, 1, 0), affine(x, 0, 0, out=x))[0]
        out = slow_add(tw.zeros_like(x), x, SLOW) if how == "slow" else affine(x, 1.1 if how == "wrong" else 1, 0)
        return how, out.T if how == "transposed" else out

    x = device.put(ramp(4, 4))
    with pytest.warns(tw.TilewrightWarning) as caught:
        how, out = body(x)
    dropped = [re.match(r"body: how=(\w+) is dropped, since .* differs .* how=slow", str(w.message))[1] for w in caught]
    assert sorted(dropped) == ["clobbering", "transposed", "wrong"]
    assert how == "padded" and out.tolist() == x.tolist() == ramp(4, 4).tolist()


def test_rounding_and_nans_are_no_disagreement(device):
    @tw.function
    def body(x):
        rounds = tw.choose("rounds", (SLOW, 0))
        return rounds, slow_add(affine(x, 1 if rounds else 1.000001, 0), x, rounds)

    assert body(device.put(np.array([1, np.nan, np.inf, -3], np.float32)))[0] == 0


def test_tunings_grow_with_the_logarithm_of_the_length(device, tunings):
    @counted
    def body(x):
        return slow_add(x, x, tw.choose("rounds", (0, 300)))

    x = device.put(np.zeros(4096, np.float32))
    for n in range(1, 4097):
        body(x[:n])
    assert tunings() == [("body", 2)] * 13
    assert len(body.traces) == 13 * 4  # before tuning, for each candidate, and with the winner


@triton.jit
def limited_kernel(out, LIMIT: tl.constexpr, VALUE: tl.constexpr):
    tl.static_assert(VALUE <= LIMIT, "past the limit")
    tl.store(out, 1)


def test_a_candidate_that_does_not_compile_fit_or_apply_is_skipped(device):
    @tw.function
    def body(x):
        how = tw.choose("how", ("uncompilable", "refusing", "oversized", "working"))
        tw.require(how != "refusing", "no")
        limited_kernel[(1, 2**40 if how == "oversized" else 1)](x, 1, 2 if how == "uncompilable" else 1)
        return how

    x = device.put(ramp(1))
    assert body(x) == "working" and x.tolist() == [1]
    assert body.explain(x).count("dropped") == 3


def test_if_every_candidate_fails_the_error_lists_why(device):
    @tw.function
    def body(x):
        value = tw.choose("value", (2, 1))
        limited_kernel[(1, 2**40)](x, 1, value)

    with pytest.raises(tw.TuningError, match=r"(?s)none of its 2 .*value=2: .*past the limit.*value=1: .*grid"):
        body(device.put(ramp(1)))


@pytest.mark.parametrize("obstacle", ["refusal", "compile error"])
def test_a_call_that_the_winner_cannot_serve_takes_the_default(obstacle, device):
    @tw.function
    def body(x):
        rounds = tw.choose("rounds", (SLOW, 0))
        unsuited = not rounds and x.shape[0] == 7
        tw.require(not (unsuited and obstacle == "refusal"), "not seven")
        limited_kernel[(1,)](x, 1, 2 if unsuited else 1)
        slow_add(x, x, rounds)
        return rounds

    assert [body(device.put(ramp(n))) for n in (8, 7, 6, 7)] == [0, SLOW, 0, SLOW]


def test_a_call_that_launches_nothing_settles_no_winner(device, tunings):
    @tw.function
    def body(x, n):
        return accumulate(x[:n], x[:n])

    x = device.put(ramp(8))
    assert body(x, 0) == SLOW and tunings() == []
    assert body(x, 8) == 0


@pytest.mark.parametrize("configured_first", [False, True])
def test_a_configuration_and_a_tuned_call_leave_each_other_alone(configured_first, device):
    function, x = tw.function(accumulate), device.put(ramp(4))
    calls = [(function, 0), (function.configured(rounds=2 * SLOW), 2 * SLOW)][:: -1 if configured_first else 1]
    assert [call(x, x) for call, _ in calls * 2] == [rounds for _, rounds in calls * 2]


def test_nested_functions_are_tuned_alone_on_real_data_and_once(device, tunings):
    first = tw.function(accumulate)

    @tw.function
    def second(x):
        # These agree only on the values that `outer` has computed.
        how = tw.choose("how", ("add", "add more slowly", "constant"))
        return how, affine(x, 0, 8) if how == "constant" else slow_add(affine(x, 1, 0), x, SLOW * len(how) // 3)

    @tw.function
    def outer(x):
        total = affine(x, 0, 1)
        return [first(total, x), first(x=total, out=total)], *second(total)

    x = device.put(np.ones(6, np.float32))
    rounds, how, out = outer(x)
    assert (rounds, how, out.tolist()) == ([0, 0], "constant", [8] * 6)
    assert tunings() == [("accumulate", 3), ("second", 3)]
    assert first(x, x) == 0 and tunings() == []


@triton.jit(do_not_specialize=["n", "tag"], do_not_specialize_on_alignment=["out", "x", "used"])
def total_kernel(out, x, used, n, tag, ROUNDS: tl.constexpr):
    values = tl.load(x + tl.arange(0, 64), tl.arange(0, 64) < n, other=0.0)
    waste = values
    for _ in range(ROUNDS):
        waste = waste * 0.5 + 1
    tl.atomic_add(out, tl.sum(tl.where(waste == -12345.5, waste, values), 0))


def autotuned_total(rounds=(SLOW, 0), **settings):
    """Gives the function, and a list that ends with the config of its latest trace."""
    used = []

    def clear(args):
        used.append(args["ROUNDS"])
        args["out"].zero_()

    configs = [triton.Config({"ROUNDS": count}, pre_hook=clear) for count in rounds]
    kernel = triton.autotune(configs, key=["n"], **settings)(total_kernel)

    @tw.function
    def total(out, x, tag=0):
        kernel[(1,)](out, x, None, x.numel(), tag)
        return out

    return total, used


def test_autotune_is_tuned_by_its_key_and_a_configs_hook_runs_on_every_call(device, tunings):
    (total, used), out = autotuned_total(), device.put(np.full(1, 99, np.float32))
    for n, tag in ((5, 0), (8, 1000), (7, -3), (9, 0)):
        assert total(out, device.put(ramp(n)), tag).tolist() == [sum(range(n))]
        assert used[-1] == 0
    assert tunings() == [("total_kernel", 2)] * 2
    assert total.configured(ROUNDS=SLOW)(out, device.put(ramp(4))).tolist() == [6]
    assert used[-1] == SLOW and tunings() == []
    with pytest.raises(tw.ArgumentError, match="no config with ROUNDS=5"):
        total.configured(ROUNDS=5)(out, out)


def test_autotunes_early_pruning_holds_for_each_call(device):
    def prune(configs, args, **kwargs):
        return [config for config in configs if config.kwargs["ROUNDS"] or args["n"] % 2 == 0]

    total, used = autotuned_total(prune_configs_by={"early_config_prune": prune})
    for n, rounds in ((8, 0), (7, SLOW)):
        assert total(device.put(ramp(1)), device.put(ramp(n))).tolist() == [sum(range(n))] and used[-1] == rounds


def test_autotunes_performance_model_limits_the_trials(device, tunings):
    model = {"perf_model": lambda n, ROUNDS, **others: abs(ROUNDS - n), "top_k": 2}
    total, used = autotuned_total((3 * SLOW, SLOW, 0), prune_configs_by=model)
    total(device.put(ramp(1)), device.put(ramp(8)))
    assert tunings() == [("total_kernel", 2)] and used[-1] == 0


def test_autotunes_own_hooks_run_around_trials_only(device):
    events = []
    total, _ = autotuned_total(
        pre_hook=lambda args, reset_only=False: events.append(args["x"].zero_() is args["x"]),
        post_hook=lambda args, exception: events.append(exception),
    )
    assert total(device.put(ramp(1)), device.put(ramp(4))).tolist() == [6]
    assert events == [True, None] * 2


def test_best_config_is_the_launchs_own_in_host_code_and_the_winner_afterwards(device, tmp_path):
    slow, fast = triton.Config({"ROUNDS": SLOW}), triton.Config({"ROUNDS": 0})
    kernel = triton.autotune([slow, fast], key=["n"])(total_kernel)

    @tw.function
    def body(x):
        kernel[(1,)](tw.zeros(1), x, None, x.numel(), 0)
        return kernel.best_config.kwargs["ROUNDS"]

    x = device.put(ramp(40))
    assert not hasattr(kernel, "best_config")
    assert body(x[:8]) == 0 and kernel.best_config is fast
    loaded = reloaded(tmp_path, body)  # this traces the default too
    assert (loaded(x[:8]), loaded(x)) == (0, SLOW) and kernel.best_config is fast
    with pytest.raises(tw.TraceError, match="total_kernel.best_config .* after the launch"):
        tw.function(lambda x: kernel.best_config.num_warps)(x)


@triton.jit(do_not_specialize_on_alignment=["parts", "x"])
def parts_kernel(parts, x, BLOCK: tl.constexpr):
    tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)), 0))


def test_configs_that_write_different_partial_sums_are_tuned_as_the_warning_says(device):
    kernel = triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=[])(parts_kernel)

    def summed(parts):
        total_kernel[(1,)](out := tw.zeros(1), parts, None, parts.numel(), 0, 0)
        return out

    @tw.function
    def autotuned(x):
        kernel[lambda meta: (32 // meta["BLOCK"],)](parts := tw.zeros(4), x)
        return summed(parts)

    @tw.function
    def chosen(x):
        block = tw.choose("block", (8, 16))
        parts_kernel[(32 // block,)](parts := tw.empty(32 // block), x, block)
        return summed(parts)

    x = device.put(ramp(32))
    with pytest.warns(tw.TilewrightWarning, match="BLOCK=16.* is dropped.* partial sums .* tw.choose"):
        assert autotuned(x).tolist() == [sum(range(32))]
    assert chosen(x).tolist() == [sum(range(32))] and chosen.explain(x).count("µs") == 2


def test_with_tuning_off_stored_results_or_else_the_defaults_are_taken(device, monkeypatch):
    small, large = device.put(ramp(4)), device.put(ramp(40))
    tw.function(accumulate)(small, small)
    monkeypatch.setenv("TILEWRIGHT_TUNE", "off")
    function = tw.function(accumulate)
    assert (function(small, small), function(large, large)) == (0, SLOW)


def test_the_budget_is_read_from_the_environment(device, monkeypatch, tunings):
    x = device.put(ramp(4))
    monkeypatch.setenv("TILEWRIGHT_TUNE", "soon")
    with pytest.raises(tw.ArgumentError, match="TILEWRIGHT_TUNE is 'soon'"):
        tw.function(accumulate)(x, x)
    monkeypatch.setenv("TILEWRIGHT_TUNE", "1e-9")
    assert tw.function(accumulate)(x, x) == SLOW and tunings() == [("accumulate", 1)]


def test_the_default_stands_if_the_copies_do_not_fit(device, monkeypatch):
    allocate, x = sandbox.Sandbox.allocate, device.put(ramp(4))
    with monkeypatch.context() as patch:
        patch.setattr(sandbox.Sandbox, "allocate", lambda self, size: allocate(self, 2**60))
        assert tw.function(accumulate)(x, x) == SLOW and x.tolist() == [0, 2, 4, 6]
    assert tw.function(accumulate)(x, x) == 0


@triton.jit
def indirect_kernel(address):
    pointer = address.to(tl.int64).to(tl.pointer_type(tl.float32))
    tl.store(pointer, tl.load(pointer) + 1)


def test_a_kernel_that_writes_through_a_raw_address_is_not_tried(device):
    @tw.function
    def body(x):
        warps = tw.choose("warps", (4, 8))
        indirect_kernel[(1,)](x.data_ptr(), num_warps=warps)

    x = device.put(ramp(1))
    body(x)
    assert x.tolist() == [1]


def test_ctrl_c_during_tuning_writes_and_stores_nothing(device, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    function, x = tw.function(accumulate), device.put(ramp(4))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bench.DeviceBench, "time", interrupt)
        function(x, x)
    assert x.tolist() == [0, 1, 2, 3]
    assert function(x, x) == 0 and x.tolist() == [0, 2, 4, 6]


def test_a_saved_bundle_carries_its_tuning_and_serves_other_buckets_by_default(device, tmp_path):
    function, x = tw.function(accumulate), device.put(ramp(40))
    function(x[:8], x[:8])
    loaded = reloaded(tmp_path, function)
    assert (loaded(x[:5], x[:5]), loaded(x, x)) == (0, SLOW)


def test_a_build_uses_only_the_results_it_is_given_and_they_narrow_nothing(device, tmp_path):
    def body(x):
        rounds = accumulate(x, x)
        tw.require(rounds or x.shape[0] != 7, "the winner cannot do seven")
        return rounds

    x, file = device.put(ramp(40)), tmp_path / "tuning.json"
    target = re.search(r" on (\S+)", tw.function(body).explain(x[:8]))[1]
    assert tuning_store.export(file) == 1

    def choices(**given):
        spec = tw.Spec((tw.Dim("n", max=40),), "float32")
        loaded = reloaded(tmp_path, tw.function(body).prepare(spec, targets=target, **given))
        return [n for n in range(1, 12) if loaded(x[:n]) == 0]

    assert choices() == []
    assert choices(tuning=file) == [5, 6, 8]
    file.write_text(re.sub(r'"model": ".*"', '"model": "another model"', file.read_text()))
    assert choices(tuning=[file]) == [5, 6, 8]
    file.write_text("{}")
    with pytest.raises(tw.BundleError, match="cannot be read as tuning results"):
        choices(tuning=file)


def test_explain_tells_the_path_the_launches_and_the_table_and_writes_nothing(device):
    @tw.function
    def body(out, x):
        return accumulate(out, x) if x.shape[0] > 2 else tw.require(False, "too short")

    x = device.put(ramp(70))
    text = body.explain(x, x)
    assert re.search(r"x.shape\[0\] > 2  \(test_tuning.py:\d+\)", text)
    assert re.search(r"slow_add_kernel\[\(2, 1, 1\)\]\(ATOMIC=False.*\n.*\n +writes out\n", text)
    assert re.search(r"choices of body: rounds=0 \(tuned on .* up to \(128, 128\)\)\n +[\d.]+ µs  rounds=0\n", text)
    assert text.count("µs") == 3 and x.tolist() == list(range(70))
    assert "(configured)" in body.configured(rounds=0).explain(x, x)
    assert body.explain(x[:1], x[:1]).endswith("refused: RefusedError: too short")
