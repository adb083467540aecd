"""A call follows the Python state that its host code reads, as the undecorated function would."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import os
import pickle
import random
import sys
import threading
import types

import numpy as np
import pytest
import triton
import triton.language as tl
from tracing import affine, counted, plan_count, reloaded

import tilewright as tw
from tilewright.trace.state import snapshot_of

X = np.ones(3, np.float32)
FACTOR = 2.0
SHIFT = tl.constexpr(1.0)


class Settings:
    inherited = 2.0

    def __init__(self):
        self.own, self.name, self.table, self.steps = 2.0, "own", {"a": 2.0, "unread": 0}, 0

    @property
    def derived(self):
        return self.own

    def method(self):
        return self.table["a"]

    @classmethod
    def of_class(cls):
        return cls.inherited

    def __call__(self):
        return self.own

    def scale(self, x):
        return affine(x, self.own, 0)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 2.0


def value_of(holder):
    return holder.own


def setter(name):
    return lambda holder: setattr(holder, name, 3.0)


def item_setter(key):
    return lambda holder: holder.__setitem__(key, 3.0)


def thread_local():
    local = threading.local()
    local.value = 2.0
    return local


def module():
    made = types.ModuleType("settings")
    made.value = 2.0
    return made


def subclass_instance():
    return type("Derived", (Settings,), {})()


# How an object is made, how host code reads 2.0 from it, and what makes that 3.0.
READS = {
    "attribute": (Settings, lambda s: s.own, setter("own")),
    "property": (Settings, lambda s: s.derived, setter("own")),
    "method": (Settings, lambda s: s.method(), lambda s: s.table.update(a=3.0)),
    "call": (Settings, lambda s: s(), setter("own")),
    "helper": (Settings, lambda s: value_of(s), setter("own")),
    "getattr": (Settings, lambda s: getattr(s, s.name), setter("own")),
    "getattr with a default": (Settings, lambda s: getattr(s, "later", 2.0), setter("later")),
    "vars": (Settings, lambda s: vars(s)["own"], setter("own")),
    "new __dict__": (Settings, lambda s: s.own, lambda s: setattr(s, "__dict__", {"own": 3.0})),
    "shadowed class attribute": (Settings, lambda s: s.inherited, setter("inherited")),
    "shadowed method": (Settings, lambda s: s.method(), lambda s: setattr(s, "method", lambda: 3.0)),
    "class attribute": (subclass_instance, lambda s: s.inherited, lambda s: setattr(type(s), "inherited", 3.0)),
    "classmethod": (subclass_instance, lambda s: s.of_class(), lambda s: setattr(type(s), "inherited", 3.0)),
    "slot": (Slotted, lambda s: s.value, setter("value")),
    "asdict": (Slotted, lambda s: dataclasses.asdict(s)["value"], setter("value")),
    "namespace": (lambda: types.SimpleNamespace(value=2.0), lambda s: s.value, setter("value")),
    "module": (module, lambda s: s.value, setter("value")),
    "thread-local": (thread_local, lambda s: s.value, setter("value")),
    "dict": (lambda: {"a": 2.0}, lambda s: s["a"], item_setter("a")),
    "new key": (dict, lambda s: s.get("a", 2.0), item_setter("a")),
    "dict's values": (lambda: {"a": 2.0}, lambda s: max(s.values()), item_setter("b")),
    "chain map": (lambda: collections.ChainMap({}, {"a": 2.0}), lambda s: s["a"], item_setter("a")),
    "list": (lambda: [1.0, 2.0], lambda s: s[-1], lambda s: s.append(3.0)),
    "list in a tuple": (lambda: ([2.0],), lambda s: s[0][0], lambda s: s[0].__setitem__(0, 3.0)),
    "set": (set, lambda s: 3.0 if "on" in s else 2.0, lambda s: s.add("on")),
    "array": (lambda: np.array([2.0]), lambda s: float(s[0]), item_setter(0)),
    "partial": (lambda: functools.partial(value_of, Settings()), lambda s: s(), lambda s: setter("own")(s.args[0])),
    "context variable": (lambda: contextvars.ContextVar("v"), lambda s: s.get(2.0), lambda s: s.set(3.0)),
    "default": (lambda: lambda v=2.0: v, lambda s: s(), lambda s: setattr(s, "__defaults__", (3.0,))),
    "code": (lambda: lambda: 2.0, lambda s: s(), lambda s: setattr(s, "__code__", (lambda: 3.0).__code__)),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("by_name", [False, True], ids=["passed on", "read by name"])
def test_a_change_to_what_host_code_reads_is_seen(name, by_name):
    make, read, change = READS[name]
    holder = make()
    if by_name:  # as `self`, whose uses are followed one by one
        method = types.MethodType(read, holder)
        function = counted(lambda x: affine(x, method(), 0))
    else:
        function = counted(lambda x: affine(x, read(holder), 0))
    assert [function(X)[0], function(X)[0], len(function.traces)] == [2, 2, 1]
    change(holder)
    assert [function(X)[0], function(X)[0], len(function.traces)] == [3, 3, 2]


@triton.jit
def shift_kernel(out):
    tl.store(out, SHIFT)


def test_the_globals_of_helpers_nested_functions_and_kernels_are_guarded(monkeypatch):
    inner = tw.function(lambda x: affine(x, FACTOR, 0))

    @tw.function
    def outer(x):
        shift_kernel[(1,)](out := inner(x))
        return out

    assert outer(X).tolist() == [1, 2, 2]
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    assert outer(X).tolist() == [1, 5, 5]
    monkeypatch.setitem(globals(), "SHIFT", tl.constexpr(7.0))
    assert outer(X).tolist() == [7, 5, 5]


def test_environment_variables_and_local_imports_are_guarded(monkeypatch):
    monkeypatch.setitem(sys.modules, "some_settings", settings := module())

    @tw.function
    def host(x):
        from some_settings import value

        return affine(x, value, float(os.environ.get("SOME_SHIFT", "0")))

    assert host(X)[0] == 2
    monkeypatch.setenv("SOME_SHIFT", "10")
    assert host(X)[0] == 12
    settings.value = 3.0
    assert host(X)[0] == 13


def test_what_is_not_read_or_comes_back_causes_no_trace():
    settings, count = Settings(), 0

    def body(x):
        nonlocal count
        count += 1
        settings.steps += 1
        return affine(x, settings.own * settings.table["a"], 0)

    function = tw.function(body)
    for step in range(12):
        settings.own, settings.table = float(step % 2), {"a": 2.0, "unread": step}
        assert function(X)[0] == 2 * (step % 2)
    assert count == settings.steps == 2


def test_host_code_that_changes_what_it_reads_is_not_replayed():
    state = {"first": True}

    def body(x):
        first, state["first"] = state["first"], False
        return affine(x, 5 if first else 2, 0)

    function = tw.function(body)
    for _ in range(2):
        state["first"] = True
        assert [function(X)[0] for _ in range(3)] == [5, 2, 2]


def test_host_code_that_fills_a_cache_keeps_its_plans(tmp_path):
    cache = {}
    function = counted(lambda x: affine(x, cache.setdefault(x.ndim, x.ndim + 1), 0))
    for _ in range(2):
        assert [function(X)[0], function(X[None])[0, 0]] == [2, 3]
    assert len(function.traces) == 2 and reloaded(tmp_path, function)(X)[0] == 2


def test_a_value_that_keeps_changing_is_named_once_and_old_plans_are_dropped():
    settings = Settings()
    function = tw.function(settings.scale)
    with pytest.warns(tw.TilewrightWarning, match="each time self.own changes") as caught:
        for step in range(100):
            settings.own = step
            assert function(X)[0] == step
    assert len(caught) == 1 and plan_count(function) <= 64


def test_a_full_function_starts_again_and_keeps_what_was_prepared(monkeypatch, tmp_path):
    monkeypatch.setattr(tw._native, "MAX_PLANS", 256 + 6)
    function = tw.function(lambda x, n: affine(x, int(n), 0)).prepare(tw.Spec((3,), "float32"), 100, targets="cpu")
    assert [function(X, n)[0] for n in range(12)] == list(range(12))
    assert plan_count(function) < 6 and reloaded(tmp_path, function)(X, 100)[0] == 100


def test_a_bundle_has_the_plans_of_one_state(tmp_path):
    settings = Settings()
    function = tw.function(settings.scale)
    function(X)
    settings.own = 3.0
    with pytest.warns(tw.TilewrightWarning, match="self.own has changed"):
        assert reloaded(tmp_path, function)(X)[0] == 2
    function(X[None])
    loaded = reloaded(tmp_path, function)
    assert loaded(X[None])[0, 0] == 3
    with pytest.raises(tw.NoPlanError):
        loaded(X)


@pytest.mark.parametrize("base, values", [(int, (1, 2)), (str, "ab"), (float, (0.5, 1.5))])
def test_an_enum_member_reaches_host_code_as_itself_and_a_bundle_as_its_value(base, values, tmp_path):
    mode = enum.Enum("Mode", dict(zip("AB", values, strict=True)), type=base)
    function = tw.function(lambda x, n=1, options=(): affine(x, 2 if options[1]["k"] is mode.A else 3, n))
    for _ in range(2):
        assert [function(X, options=(7, {"k": given}))[0] for given in mode] == [3, 4]
    assert [reloaded(tmp_path, function)(X, options=(7, {"k": value}))[0] for value in values] == [3, 4]
    assert function(X, options=(7, {"k": values[0]}))[0] == 4


def double(x):
    return affine(x, tw.choose("factor", (2, 2.0)), 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copied_function_reads_the_copy_of_its_object(clone, untuned):
    original = Settings()
    original.fast = tw.function(original.scale)
    original.fast(X)
    twin = clone(original)
    twin.own = 3.0
    assert [original.fast(X)[0], twin.fast(X)[0], clone(twin.fast)(X)[0]] == [2, 3, 3]
    configured = clone(tw.function(double).configured(factor=2.0))
    assert configured(X)[0] == 2 and "factor=2.0" in repr(configured)


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_give_what_the_undecorated_function_gives(seed, monkeypatch):
    torch = pytest.importorskip("torch")
    rng, settings, bias = random.Random(seed), Settings(), [0.0]
    layer = torch.nn.Sequential(torch.nn.Dropout(0.5))

    def body(x):
        value = FACTOR * settings.method() + bias[-1] + (layer[0].p if layer.training else 0)
        value += 8 * torch.is_grad_enabled() + 16 * torch.is_autocast_enabled("cpu") + 32 * getattr(x, "tag", 0)
        value += 64 * (torch.get_float32_matmul_precision() == "high") + 128 * (x.shape[0] > 4)
        return torch.full(x.shape, value) if not x.requires_grad else torch.zeros(x.shape)

    changes = [
        lambda: monkeypatch.setitem(globals(), "FACTOR", rng.choice([1.0, 2.0])),
        lambda: settings.table.update(a=rng.choice([1.0, 3.0])),
        lambda: bias.append(rng.choice([0.0, 0.25])) or bias.pop(0),
        lambda: layer.train(rng.random() < 0.5),
        lambda: setattr(layer[0], "p", rng.choice([0.5, 0.125])),
        lambda: torch.set_default_dtype(rng.choice([torch.float32, torch.float64])),
        lambda: torch.set_float32_matmul_precision(rng.choice(["high", "highest"])),
    ]
    function = tw.function(body)
    try:
        for _ in range(80):
            rng.choice(changes)()
            x = torch.ones(rng.randint(1, 8), dtype=torch.float32)
            with torch.set_grad_enabled(rng.random() < 0.5), torch.autocast("cpu", enabled=rng.random() < 0.3):
                x.requires_grad_(not torch.is_grad_enabled() and rng.random() < 0.3)
                if rng.random() < 0.3:
                    x.tag = 1
                torch.testing.assert_close(function(x), body(x), rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def test_an_installed_package_s_data_is_guarded_but_its_code_is_not_followed():
    config = pytest.importorskip("transformers").GPT2Config(n_embd=24)

    def body(x):
        assert pytest.approx(1.0) == 1.0
        return config.hidden_size + x.shape[0]  # which the class maps to n_embd

    function = tw.function(body)
    assert function(X) == 27 and len(snapshot_of(body).checks) < 200
    config.n_embd = 48
    assert function(X) == 51
