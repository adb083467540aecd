"""What a name holds after a loop or a branch, against the same code in plain Python."""

import numpy as np
import pytest
from arrangements import X, run, tiled, zeros

import tilewright as tw
import tilewright.language as ntl
from tilewright import Tensor

pytestmark = pytest.mark.usefixtures("untuned")


def keeps_last(n):
    i = 7
    for i in range(n):  # noqa: B007
        pass
    return i


def counts_down(n):
    for i in range(n + 5, -1, -2):  # noqa: B007
        pass
    return i


def reassigns(n):
    i = 9
    for i in range(n):
        if i > 1:
            i = i * 10
    return i


def nests(n):
    total = 0
    for i in range(3):
        for i in range(n):  # noqa: B007
            total += 1
        total += 100 * i
    return total + i


def reads_in_the_next_turn(n):
    total, j = 0, 5
    for i in range(3):
        total = total * 10 + j
        for j in range(n + i):  # noqa: B007
            pass
    return total


def loops_in_a_branch(n):
    total = 0
    for i in range(2):
        total += i
    if n > 1:
        for i in range(n):
            total += i
    return total * 10 + i


def reuses_the_name(n):
    total = 0
    for i in range(n):
        total += i
    if n > 1:
        for i in range(n):
            total += i
    i = 0.5
    return total + i


def is_read_by_a_closure(n):
    def doubled():
        return 2 * i

    i = 4
    for i in range(n):  # noqa: B007
        pass
    return doubled()


LOOPS = [
    keeps_last,
    counts_down,
    reassigns,
    nests,
    reads_in_the_next_turn,
    loops_in_a_branch,
    reuses_the_name,
    is_read_by_a_closure,
]


@pytest.mark.parametrize(("function", "dtype"), [*((loop, "int32") for loop in LOOPS), (keeps_last, "int64")])
def test_a_loop_s_variable_has_python_s_value_after_the_loop(device, function, dtype):
    def application(n, out):
        out = function(n)

    kernel = tw.make(lambda n, out: (n, out), application, (Tensor(1), Tensor(1)))
    found = run(device, kernel, np.arange(5, dtype=dtype), zeros(5))
    assert found.tolist() == [function(n) for n in range(5)]


def test_the_variable_of_a_loop_with_known_limits_outlives_it_too(device):
    def application(x, out):
        for j in ntl.static_range(4):  # noqa: B007
            pass
        out = x + keeps_last(3) + 10 * keeps_last(0) + 100 * keeps_last(x.source.shape[0]) + 1000 * j

    found = run(device, tw.make(tiled, application, (Tensor(1), Tensor(1))), X, zeros(19))
    np.testing.assert_array_equal(found, X + 2 + 70 + 1800 + 3000)


def test_a_value_that_only_a_loop_assigns_is_refused_after_it():
    def application(x, out):
        for i in range(3):
            doubled = 2 * i
        out = x + doubled

    with pytest.raises(tw.CompileError, match="doubled .* only inside a loop"):
        tw.make(tiled, application, (Tensor(1), Tensor(1)))


def by_branches(mode):
    if mode == 0:
        rounding: ntl.constexpr = "rtz"
    elif mode == 1:
        rounding = "rtne"
    else:
        rounding = "rtz"
    return rounding


def by_overriding(mode):
    rounding = "rtz"
    nearest = mode > 0
    if nearest:
        rounding = "rtne"
    if mode == 2:
        rounding = "rtz"
    return rounding


def by_returning(mode):
    if mode == 1:
        return "rtne"
    return "rtz"


def by_an_expression(mode):
    rounding = "rtne" if mode == 1 else "rtz"
    return rounding


@pytest.mark.parametrize("choose", [by_branches, by_overriding, by_returning, by_an_expression])
def test_a_constexpr_can_choose_a_string(device, choose):
    def application(x, mode, out):
        out = x.to(ntl.float16, fp_downcast_rounding=choose(mode))

    kernel = tw.make(tiled, application, (Tensor(1), Tensor(0, constexpr=True), Tensor(1)))
    x = np.float32([2051])  # halfway between 2050 and 2052
    assert [run(device, kernel, x, mode, zeros(1))[0] for mode in range(3)] == [2050, 2052, 2050]


def test_a_constexpr_can_choose_a_size(device):
    def application(wide, out):
        if wide:
            size: ntl.constexpr = 8
        else:
            size: ntl.constexpr = 4
        out = ntl.sum(ntl.arange(0, size))

    kernel = tw.make(tiled, application, (Tensor(0, constexpr=True), Tensor(1)))
    assert [run(device, kernel, wide, zeros(1))[0] for wide in (True, False)] == [28, 6]


def test_a_string_that_the_data_would_choose_is_refused():
    def application(x, out):
        out = x.to(ntl.float16, fp_downcast_rounding=by_branches(ntl.sum(x)))

    with pytest.raises(tw.CompileError, match="rounding is a string, so only a condition on constexprs"):
        tw.make(tiled, application, (Tensor(1), Tensor(1)))
