"""`tilewright.torch.AdamW`, beside PyTorch's."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tilewright.torch import AdamW


def optimizer(kind, device, **options):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(size, device=device)) for size in (7, 5000, 3)]
    return kind(
        [{"params": params[:2]}, {"params": params[2:], "lr": 0.5, "weight_decay": 0}], **{"lr": 0.1, **options}
    )


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for at, param in enumerate(parameters(optimizer)):
            param.grad = None if (at, step) in ((0, 0), (0, 1), (1, 3)) else torch.randn_like(param)
        optimizer.step()


@pytest.mark.parametrize("capturable", [False, True])
def test_it_follows_pytorch_with_a_scheduler_and_missing_gradients(device, capturable):
    ours, theirs = optimizer(AdamW, device.name, capturable=capturable), optimizer(torch.optim.AdamW, device.name)
    for one in ours, theirs:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(one, [0.1, 0.3], total_steps=10)  # it also cycles the betas
        for step in (2, 3, 4, 0, 5):
            train(one, [step])
            scheduler.step()
    assert_close(parameters(ours), parameters(theirs))
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False)


@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_each_resumes_from_the_state_of_the_other(device, kinds):
    first, second = optimizer(kinds[0], device.name), optimizer(kinds[1], device.name, betas=(0.5, 0.5))
    train(first, range(3))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for source, param in zip(parameters(first), parameters(second), strict=True):
        param.data.copy_(source)
    for one in first, second:
        train(one, range(3, 6))
    assert_close(parameters(first), parameters(second))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_replays_the_step():
    rate = torch.tensor(0.1, device="cuda")
    ours, theirs = optimizer(AdamW, "cuda", capturable=True, lr=rate), optimizer(torch.optim.AdamW, "cuda")
    for one in ours, theirs:
        train(one, [2])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for lr in (0.2, 0.05):
        rate.fill_(lr)
        theirs.param_groups[0]["lr"] = lr
        graph.replay()
        theirs.step()
    assert_close(parameters(ours), parameters(theirs))


def test_it_updates_the_local_shards_of_dtensors():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def sharded(rows):  # as the second of two processes sees it
        local = torch.randn(rows // 2, 3)
        return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size((rows, 3)), stride=(3, 1))

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        mesh = DeviceMesh("cpu", [0, 1])
        params = [nn.Parameter(sharded(rows)) for rows in (1, 5)]
        shards = [nn.Parameter(param.to_local().clone()) for param in params]
        for param, shard in zip(params, shards, strict=True):
            param.grad = sharded(len(param))
            shard.grad = param.grad.to_local()
        ours = AdamW(params)
        ours.step()
        torch.optim.AdamW(shards).step()
        assert_close([param.to_local() for param in params], shards)
        assert ours.state_dict()["state"][1]["exp_avg"].placements == (Shard(0),)
    finally:
        dist.destroy_process_group()


def test_a_parameter_that_is_listed_twice_is_refused():
    with pytest.warns(match="duplicate parameters"), pytest.raises(tw.ArgumentError, match="one parameter twice"):
        AdamW([torch.ones(3, requires_grad=True)] * 2)


def test_mistakes_are_named():
    with pytest.raises(tw.ArgumentError, match="each beta"):
        optimizer(AdamW, "cpu", betas=(0.9, 1.0))
    ours = optimizer(AdamW, "cpu")
    ours.load_state_dict(optimizer(torch.optim.AdamW, "cpu", amsgrad=True).state_dict())
    with pytest.raises(tw.ArgumentError, match="no amsgrad"):
        ours.step()
