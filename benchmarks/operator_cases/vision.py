"""Convolutions, pools, norms over channels, and mixtures of experts."""

from functools import cache, partial

import torch
import torch.nn.functional as F

from operator_cases import Case
from tilewright import ops

# Each distinct layer of ResNet-50: input channels, output channels, input side, filter side and stride.
RESNET = [(3, 64, 224, 7, 2), (64, 64, 56, 1, 1), (64, 64, 56, 3, 1), (64, 256, 56, 1, 1), (256, 64, 56, 1, 1)]
for width, side in ((128, 28), (256, 14), (512, 7)):
    RESNET += [
        (2 * width, width, 2 * side, 1, 1),
        (width, width, 2 * side, 3, 2),
        (2 * width, 4 * width, 2 * side, 1, 2),
        (width, 4 * width, side, 1, 1),
        (4 * width, width, side, 1, 1),
        (width, width, side, 3, 1),
    ]


def drawn(*shape, last=False):
    values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if last else values


def resnet():
    for channels, filters, side, size, stride in RESNET:
        x, weight = drawn(32, channels, side, side, last=True), drawn(filters, channels, size, size, last=True)
        args = x, weight, None, stride, size // 2
        yield Case(
            "conv2d on ResNet-50, batch 32",
            f"{channels}→{filters} at {side}², {size}×{size}/{stride}",
            partial(ops.conv2d, *args),
            {"cuDNN": partial(F.conv2d, *args)},
            flops=2 * 32 * (side // stride) ** 2 * weight.numel(),
        )


def like_pytorch(name, note, x, *args, **options):
    ours, theirs = (partial(getattr(module, name), x, *args, **options) for module in (ops, F))
    label = f"{name} {'×'.join(map(str, x.shape))}{'' if x.is_contiguous() else ', channels last'}{note}"
    return Case("images", label, ours, {"PyTorch": theirs}, x.nbytes, writes_result=True)


def images():
    yield like_pytorch("conv1d", ", 3 taps", drawn(8, 512, 3000), drawn(512, 512, 3), drawn(512), padding=1)
    yield like_pytorch(
        "conv3d", ", 3³", drawn(4, 64, 16, 56, 56, last=True), drawn(64, 64, 3, 3, 3, last=True), padding=1
    )
    for last in (False, True):
        x, large, small = (drawn(32, c, side, side, last=last) for c, side in ((256, 56), (64, 112), (2048, 7)))
        yield like_pytorch("conv2d", ", depthwise", x, drawn(256, 1, 3, 3), padding=1, groups=256)
        yield like_pytorch("max_pool2d", ", 3×3/2", large, 3, 2, 1)
        yield like_pytorch("avg_pool2d", ", 2×2", x, 2)
        yield like_pytorch("adaptive_avg_pool2d", ", to 1", small, 1)
        moments = drawn(4, 256).float().abs()
        yield like_pytorch("batch_norm", "", x, *moments)
        yield like_pytorch("batch_norm", ", training", x, *moments, training=True)
        yield like_pytorch("group_norm", ", 32 groups", x, 32, *drawn(2, 256))
    x = drawn(32, 128, 28, 28)
    yield like_pytorch("conv2d", ", 3×3", x, drawn(128, 128, 3, 3), padding=1)
    yield like_pytorch("lp_pool2d", ", 2×2", x, 2, 2)
    yield like_pytorch("adaptive_max_pool2d", ", to 5", x, 5)
    yield like_pytorch("instance_norm", "", x)


def softmax_route(logits):
    return logits.softmax(1).topk(8)


def grouped_route(logits, bias):
    scores = logits.sigmoid()
    keys = (scores + bias).unflatten(1, (8, -1))
    losers = keys.topk(2).values.sum(2).topk(4, largest=False).indices[..., None].expand(-1, -1, keys.shape[2])
    ids = keys.scatter(1, losers, -torch.inf).flatten(1).topk(8).indices
    return scores.gather(1, ids), ids


def same_route(theirs, found):
    """Rounding may swap two experts whose scores are all but equal."""
    expected = theirs()
    same = found[1] == expected[1]
    assert same.float().mean() > 0.999
    torch.testing.assert_close(found[0][same], expected[0][same])


def same_order(ids, found):
    assert torch.equal(found[0][found[0] < ids.numel()].long(), ids.flatten().argsort(stable=True))


def expert_by_expert(x, matrices, order, counts):
    """The sort and its counts are given, as ours are."""
    rows = x[order // 2].split(counts)
    products = torch.cat([part @ matrix.T for part, matrix in zip(rows, matrices, strict=True)])
    return torch.empty_like(products).index_copy_(0, order, products).unflatten(0, (-1, 2))


def grouped(x, weight, routes, block, scales):
    """`routes` keeps its result from the first call, which is not timed."""
    return ops.grouped_matmul(x, weight, *routes(), 2, block, scales=scales)


def experts():
    def case(name, ours, theirs, **facts):
        return Case("mixtures of experts", name, ours, {"PyTorch": theirs}, **facts)

    logits, bias = torch.randn(4096, 256, device="cuda"), torch.randn(256, device="cuda") / 8
    for ours, theirs in (
        (partial(ops.topk_softmax, logits, 8), partial(softmax_route, logits)),
        (partial(ops.grouped_topk, logits, 8, False, 8, 4, "sigmoid", 1.0, bias), partial(grouped_route, logits, bias)),
    ):
        name = f"{ours.func.__name__} 4096×256, top 8"
        yield case(name, ours, theirs, bytes=logits.nbytes, check=partial(same_route, theirs))
    ids, x = logits.topk(8).indices.int(), drawn(4096, 8, 4096)
    align, sort = partial(ops.moe_align_block_size, ids, 64, 256), partial(ids.flatten().argsort, stable=True)
    yield case(
        "moe_align_block_size 4096×8, beside a sort", align, sort, bytes=2 * ids.nbytes, check=partial(same_order, ids)
    )
    yield case("moe_sum 4096×8×4096", partial(ops.moe_sum, x), partial(x.sum, 1), bytes=x.nbytes * 9 // 8)

    levels, scales = torch.randint(16, (8, 4096, 4096), device="cuda", dtype=torch.int8), drawn(8, 4096, 32) / 16
    matrices = ((levels - 8).unflatten(2, (32, -1)) * scales[..., None]).flatten(2)
    packed = levels[..., ::2].byte() + 16 * levels[..., 1::2].byte()
    for tokens, block in ((16, 16), (4096, 128)):
        x, ids = drawn(tokens, 4096), torch.randn(tokens, 8, device="cuda").topk(2).indices.int()
        routes, flat = cache(partial(ops.moe_align_block_size, ids, block, 8)), ids.flatten()
        theirs = partial(expert_by_expert, x, matrices, flat.argsort(), flat.bincount(minlength=8).tolist())
        for kind, weight, scale in (("bf16", matrices, None), ("int8", levels - 8, scales), ("int4", packed, scales)):
            ours = partial(grouped, x, weight, routes, block, scale)
            yield case(f"grouped_matmul {tokens}×2 by 8×4096², {kind}", ours, theirs, flops=4 * tokens * 4096**2)


def cases():
    yield from resnet()
    yield from images()
    yield from experts()
