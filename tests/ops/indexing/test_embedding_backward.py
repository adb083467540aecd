import pytest
from ops.table import torch

import tilewright as tw
from tilewright import ops


def summed(grad, tokens, count):
    kept = (tokens >= 0) & (tokens < count)
    return torch.zeros(count, grad.shape[-1], dtype=torch.float64).index_add(
        0, tokens[kept].long(), grad[kept].double()
    )


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("shape", "count", "width", "dtype"),
    [
        ((3, 400), 11, 61, torch.bfloat16),
        ((90,), 200, 2100, torch.float32),
        ((1,), 3, 5, torch.float16),
        ((70,), 1, 16, torch.float64),
        ((), 4, 5, torch.float32),
        ((0,), 4, 5, torch.float32),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_each_row_is_the_sum_over_its_tokens(shape, count, width, dtype, device):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(-1, count + 1, shape, generator=generator)
    grad = torch.randn(*shape, width, generator=generator).to(dtype)
    found = ops.embedding_backward(grad.to(device.name), tokens.to(device.name), count)
    torch.testing.assert_close(found.cpu(), summed(grad, tokens, count).to(dtype))


def test_a_token_that_repeats_is_summed_in_float32_and_padding_gets_nothing(device):
    tokens = torch.tensor([2] * 1024 + [4, 0, 4], device=device.name)
    grad = torch.ones(len(tokens), 61, dtype=torch.bfloat16, device=device.name)
    assert ops.embedding_backward(grad, tokens, 5)[:, -1].tolist() == [1, 0, 1024, 0, 2]
    assert ops.embedding_backward(grad, tokens, 5, -1)[:, -1].tolist() == [1, 0, 1024, 0, 0]
    with pytest.raises(tw.RefusedError, match="padding_idx"):
        ops.embedding_backward(grad, tokens, 5, 5)
