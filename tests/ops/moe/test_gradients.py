"""The gradients of a mixture of experts, beside those of the same maths in PyTorch."""

import pytest
import torch
from ops.gradients import agrees
from ops.images import DTYPES, drawn, varied

import tilewright as tw
from tilewright import ops

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.mark.parametrize(
    ("scoring", "grouped", "renormalize", "dtype"),
    varied([(way, grouped) for way in ("softmax", "sigmoid") for grouped in (False, True)], (True, False), DTYPES),
)
@pytest.mark.sampled(1)
def test_the_routing_weights_pass_their_gradient_to_the_logits(device, scoring, grouped, renormalize, dtype):
    def route(logits, bias):
        if grouped:
            return ops.grouped_topk(logits, 3, renormalize, 6, 2, scoring, 2.5, bias)
        return getattr(ops, f"topk_{scoring}")(logits, 3, renormalize, bias)

    given = drawn(device, (37, 30), dtype), drawn(device, (30,)) / 8
    ids = route(*given)[1].cpu().long()

    def reference(logits, bias):
        weights = (logits.softmax(1) if scoring == "softmax" else logits.sigmoid()).gather(1, ids)
        return (weights / weights.sum(1, keepdim=True) if renormalize else weights) * (2.5 if grouped else 1)

    assert agrees(route, reference, (given, {}))


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("tokens", "columns", "depth", "block", "dtype", "weighted"),
    varied([(37, 70, 45, 16), (150, 144, 128, 64), (0, 8, 8, 16)], DTYPES, ("learned", "fixed", None)),
)
@pytest.mark.sampled(1)
def test_experts_have_the_gradients_of_their_products(device, tokens, columns, depth, block, dtype, weighted):
    """Ids of -1 and 5 are dropped. Expert 1 is elsewhere, 0 and 3 share a weight, and the last weight is never used."""
    ids = torch.randint(-1, 6, (tokens, 3), generator=torch.Generator().manual_seed(0))
    places = torch.tensor([2, -1, 0, 2, 1, -1])
    routes = ops.moe_align_block_size(ids.to(device.name), block, 5, places[:5].to(device.name))

    def ours(x, weight, factors=None):
        return ops.moe_sum(ops.grouped_matmul(x, weight, *routes, 3, block, factors))

    def reference(x, weight, factors=1):
        return torch.einsum("tk,tjnk,tj->tn", x, weight[places[ids]], (places[ids] >= 0).double() * factors)

    tensors = drawn(device, (tokens, depth), dtype), drawn(device, (4, columns, depth), dtype) / 8
    options = {"factors": drawn(device, (tokens, 3))} if weighted else {}
    assert agrees(ours, reference, (tensors, options), 4, options if weighted == "fixed" else ())


def test_quantized_experts_say_that_they_have_no_gradient():
    routes = ops.moe_align_block_size(torch.zeros(2, 1, dtype=torch.int32), 16, 1)
    x, weight = torch.ones(2, 16, requires_grad=True), torch.ones(1, 16, 16, dtype=torch.int8)
    with pytest.raises(tw.RefusedError, match="quantized"):
        ops.grouped_matmul(x, weight, *routes, 1, 16, scales=torch.ones(1, 16, 1)).sum().backward()
