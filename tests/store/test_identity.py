"""The two digests: of what a binary is made from, and of which function a tuning result belongs to."""

import collections
import dataclasses
import enum
import fractions
import functools
import types
import typing

import numpy as np
import pytest
import triton
import triton.language as tl
from triton import cdiv

import tilewright as tw
from tilewright import ops
from tilewright.backends import triton_compat  # noqa: F401 (it says what identifies Triton's objects)
from tilewright.store.identity import identity, tuning_identity


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Settings:
    def __init__(self, value):
        self.value = value

    def scale(self):
        return self.value

    def __getitem__(self, index):
        return self.value


def reading_through_a_helper(value):
    settings = types.SimpleNamespace(block=1, scale=value)

    def helper():
        return settings.scale

    return lambda: (helper, settings.block)


def reading_twice(value):
    settings = types.SimpleNamespace(block=1, scale=value)
    return lambda: settings.block, lambda: settings.scale


@pytest.mark.parametrize(
    "make",
    [
        lambda value: value * 1.0,
        lambda value: (True, 1)[value - 1],
        lambda value: tl.constexpr(value),
        lambda value: (tl.float16, tl.bfloat16)[value - 1],
        lambda value: (tl.PropagateNan.NONE, tl.PropagateNan.ALL)[value - 1],
        lambda value: fractions.Fraction(1, value),
        lambda value: np.full(3, value),
        lambda value: lambda default=value: np.add(default, 1),
        lambda value: (lambda settings: lambda: settings.scale())(Settings(value)),
        lambda value: Settings(value).scale,
        lambda value: (lambda settings: lambda: settings[0])(Settings(value)),
        lambda value: slice(0, value),
        lambda value: collections.deque([value]),
        Slotted,
        reading_through_a_helper,
        reading_twice,
    ],
)
@pytest.mark.parametrize("digest", [identity, tuning_identity])
def test_an_identity_follows_the_value_and_not_the_object(make, digest):
    assert digest(make(1)) == digest(make(1)) != digest(make(2))


MEMBERS = {
    "constant": lambda size: size,
    "property": lambda size: property(lambda self: size),
    "cached_property": lambda size: functools.cached_property(lambda self: size),
    "classmethod": lambda size: classmethod(lambda cls: size),
}
HOLDERS = {
    "class": lambda members: type("Settings", (), members),
    "instance": lambda members: type("Settings", (), members)(),
    "inheriting": lambda members: type("Child", (type("Settings", (), members),), {})(),
    "dataclass": lambda members: dataclasses.make_dataclass("Settings", ["block"], namespace=members)(4),
    "named_tuple": lambda members: type("Settings", (typing.NamedTuple("Base", [("block", int)]),), members)(4),
    "int": lambda members: type("Settings", (int,), members)(4),
    "enum": lambda members: enum.Enum("Mode", ["A"], type=type("Settings", (), members)).A,
}


@pytest.mark.parametrize("member", MEMBERS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_binary_s_key_covers_the_class_of_a_constexpr(holder, member):
    def key(size):
        return identity(HOLDERS[holder]({"size": MEMBERS[member](size)}))

    assert key(2) == key(2) != key(3)


@pytest.mark.parametrize(
    "holder", [lambda: types.ModuleType("settings"), lambda: Settings(0)], ids=["module", "object"]
)
def test_a_binary_s_key_covers_what_only_a_helper_reads_of_a_global(holder):
    @triton.jit
    def size_in(given):
        return given.size

    def key(size):
        settings = holder()
        settings.size = size

        @triton.jit
        def kernel(out):
            tl.store(out, size_in(settings))

        return identity(kernel)

    assert key(2) == key(2) != key(3)


def test_a_binary_s_key_covers_all_of_a_large_table():
    assert identity(np.zeros(5000)) != identity(np.eye(1, 5000, 4999)[0])


def test_a_tuning_result_s_key_ignores_what_the_process_has_run(untuned, monkeypatch):
    memo, calls = {}, 0

    def remember(size):
        memo[size] = memo.get(size, 0) + 1

    def host(x):
        nonlocal calls
        calls += 1
        remember(len(memo))
        return ops.add(ops.mm(x, x), x.shape[0])

    before = tuning_identity(host)
    tw.function(host)(np.ones((2, 2), "f"))
    ops.linear(np.ones((2, 8), "f"), np.ones((8, 8), "f"), activation="relu")
    monkeypatch.setitem(globals(), "shape", (2, 2))  # as a script's loop might, beside `x.shape`
    assert calls and memo and tuning_identity(host) == before


def test_a_tuning_result_s_key_ignores_the_text_of_triton_s_own_functions():
    def host(x):
        return cdiv(x.numel(), 16)

    before, text = tuning_identity(host), cdiv.src
    cdiv._unsafe_update_src(text + "    # as another version has it\n")
    try:
        assert tuning_identity(host) == before
    finally:
        cdiv._unsafe_update_src(text)
