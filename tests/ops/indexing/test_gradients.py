"""The gradients of the operators that move and sort elements, beside PyTorch's."""

from dataclasses import replace

import pytest
from ops.gradients import check_gradients, check_op_info_gradients
from ops.indexing import cases as indexing
from ops.sort import cases as sort
from ops.table import FLOATS, Row, T, call, sampled, sharded, torch

from tilewright import ops

pytestmark = pytest.mark.usefixtures("untuned")


def stable_topk(x, k, dim=-1, largest=True, sorted=True):
    values = x.sort(dim=dim, descending=largest, stable=True).values
    return values.narrow(dim, 0, k) if x.ndim else values.topk(k).values


def stable_quantile(x, *args, **options):
    return torch.quantile(x + torch.arange(x.numel(), dtype=x.dtype).view(x.shape) * 1e-15, *args, **options)


def median_at_our_index(x, dim=None, keepdim=False):
    if dim is None:
        return x.median()
    values = x.gather(dim, ops.median(x.detach(), dim, True)[1])
    return values if keepdim else values.squeeze(dim)


# Among equal elements, PyTorch's own functions may give the gradient to any.
REFERENCES = {
    "topk": stable_topk,
    "median": median_at_our_index,
    "quantile": stable_quantile,
    "msort": lambda x: x.sort(dim=0, stable=True).values,
}
MORE = [
    Row("embedding", [call(indexing.indices(4, 30, among=11), T(11, 61), row) for row in (None, 3, -1)]),
    Row("quantile", [call(T(5, 9, 3), T(4, values=range(2)), 1, True), call(T(30), T(values=range(2)))]),
]


def of_floats(rows):
    return [
        replace(
            row,
            calls=[given for given in row.calls if given[0][-1] is not torch.float8_e4m3fn],
            dtypes=[d for d in row.dtypes if d in FLOATS],
            reference=REFERENCES.get(row.name, row.reference),
        )
        for row in rows
        if row.name != "argsort"
    ]


@pytest.mark.parametrize("row", sharded(of_floats([*indexing.ROWS, *sort.ROWS, *MORE])), ids=str)
@pytest.mark.sampled(3)
def test_gradients_agree_with_pytorch(row, device):
    check_gradients(row, device)


WITH_SAMPLES = sampled(of_floats([*indexing.WITH_SAMPLES, *sort.WITH_SAMPLES]), 2, "gradients")


@pytest.mark.parametrize("row", sharded(WITH_SAMPLES, by_dtype=True), ids=str)
@pytest.mark.filterwarnings("ignore:(cat|stack) keeps making new plans")  # the samples' lists have many lengths
def test_gradients_agree_on_pytorchs_own_samples(row, device):
    check_op_info_gradients(row, device)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda x, index: ops.index_select(x, 0, index), [0, 2, 0]),
        (lambda x, index: ops.embedding(index, x[:, None]), [0, 2, 0]),
        (lambda x, index: ops.index(x, [index]), [0, 2, 1]),
    ],
)
@pytest.mark.sampled(1)
def test_an_index_that_read_nothing_gives_no_gradient(read, expected, device):
    x = torch.ones(3, device=device.name, requires_grad=True)
    read(x, torch.tensor([1, 3, -1, 1], device=device.name)).sum().backward()
    assert x.grad.tolist() == expected


def test_the_part_of_src_that_a_scatter_leaves_out_has_zeros(device):
    src = torch.ones(2, 3, device=device.name, requires_grad=True)
    found = ops.scatter(torch.zeros(2, 2, device=device.name), 1, torch.tensor([[1, 0]], device=device.name), src)
    found.backward(torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device.name))
    assert src.grad.tolist() == [[2, 1, 0], [0, 0, 0]]
