"""`AdamW`, PyTorch's optimizer on `ops.adamw`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import ops
from ..dynamo import outside_dynamo
from ..errors import ArgumentError

State = dict[str, Any]  # of one parameter: "step", "exp_avg" and "exp_avg_sq"
# The other settings of a group of `torch.optim.AdamW`, which needs them in a state that it loads.
_PYTORCHS = {"amsgrad": False, "foreach": None, "differentiable": False, "fused": None, "decoupled_weight_decay": True}


def _shards(lists: Sequence[list[Any]]) -> Sequence[list[Any]]:
    """Returns the parameters, gradients and moments with each DTensor replaced by its local shard."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or module.DTensor not in map(type, lists[1]):
        return lists
    for at, (param, grad) in enumerate(zip(*lists[:2], strict=True)):
        if isinstance(grad, module.DTensor) and grad.placements != param.placements:  # such as a partial sum
            lists[1][at] = grad.redistribute(placements=param.placements)
    # The shards are written behind the DTensors' backs, and autograd keeps its count on those.
    torch.autograd.graph.increment_version(lists[0])
    return [[x._local_tensor if isinstance(x, module.DTensor) else x for x in tensors] for tensors in lists]


def _number(value: Any, device: torch.device | None = None) -> Any:
    """Returns a setting as a number, unless it is a tensor on this device."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.reshape(()) if value.device == device else value.item()


class AdamW(torch.optim.Optimizer):  # type: ignore[misc]
    """`torch.optim.AdamW` with one call of `ops.adamw` for each group. Each loads the other's `state_dict()`.

    With `capturable=True` the steps are counted on the device, so that a CUDA graph can replay `step()`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        capturable: bool = False,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ArgumentError(
                "lr, eps and weight_decay must be at least 0, and each beta also less than 1, but they are "
                f"{lr}, {eps}, {weight_decay} and {betas}"
            )
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "maximize": maximize, "capturable": capturable, **_PYTORCHS})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses a parameter that is listed twice, since the two updates would race within one launch."""
        super().add_param_group(param_group)
        if len(set(params := self.param_groups[-1]["params"])) < len(params):
            self.param_groups.pop()
            raise ArgumentError("a group has one parameter twice, such as a tied weight. List it once.")

    # A state's "step" is an int. In a capturable group it is a tensor, which the parameters at that step share.

    def state_dict(self) -> dict[str, Any]:
        """Gives each parameter a tensor of its own for "step", as PyTorch does."""
        saved: dict[str, Any] = super().state_dict()
        saved["state"] = {
            key: state and {**state, "step": torch.as_tensor(state["step"], dtype=torch.float32).clone()}
            for key, state in saved["state"].items()
        }
        return saved

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends both `load_state_dict` and unpickling."""
        super().__setstate__(state)
        for group in self.param_groups:
            counters: dict[object, torch.Tensor] = {}
            for param in filter(self.state.get, group["params"]):
                self.state[param]["step"] = self._counter(group, param, int(self.state[param]["step"]), counters)

    @staticmethod
    def _counter(group: dict[str, Any], param: torch.Tensor, step: int, shared: dict[object, torch.Tensor]) -> Any:
        if not group["capturable"]:
            return step
        if (step, param.device) not in shared:
            shared[step, param.device] = torch.full((), step, dtype=torch.int64, device=param.device)
        return shared[step, param.device]

    def _batches(self, group: dict[str, Any]) -> Iterable[tuple[list[Any], list[Any], list[State]]]:
        """Returns the parameters that have gradients, with those and their states, by step and device."""
        batches: dict[object, tuple[list[Any], list[Any], list[State]]] = {}
        counters: dict[object, torch.Tensor] = {}
        left_behind: dict[object, torch.Tensor] = {}
        for param in group["params"]:
            if (grad := param.grad) is None:
                if group["capturable"] and (state := self.state.get(param)):  # its count must not advance with others
                    if state["step"] not in left_behind:
                        left_behind[state["step"]] = state["step"].clone()
                    state["step"] = left_behind[state["step"]]
                continue
            if not (state := self.state[param]):
                state["step"] = self._counter(group, param, 0, counters)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
            if (batch := batches.get(key := (state["step"], param.device))) is None:
                batch = batches[key] = [], [], []
            batch[0].append(param)
            batch[1].append(grad)
            batch[2].append(state)
        return batches.values()

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float | torch.Tensor | None = None) -> Any:
        """Updates the parameters that have gradients. Those are divided by `grad_scale` as they are read."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._update(grad_scale)
        return loss

    @outside_dynamo
    def _update(self, grad_scale: float | torch.Tensor | None) -> None:
        for group in self.param_groups:
            if group["amsgrad"] or not group.get("decoupled_weight_decay", True):
                raise ArgumentError("this AdamW has no amsgrad, and always decouples the weight decay")
            for params, grads, states in self._batches(group):
                device, step = params[0].device, states[0]["step"]
                if not group["capturable"] and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    raise ArgumentError("a CUDA graph would replay one step number. Make AdamW with capturable=True.")
                step += 1
                moments = [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq")]
                ops.adamw(
                    *_shards([params, grads, *moments]),
                    step,
                    lr=_number(group["lr"], device),
                    betas=tuple(map(_number, group["betas"])),
                    eps=group["eps"],
                    weight_decay=group["weight_decay"],
                    maximize=group["maximize"],
                    grad_scale=_number(grad_scale, device),
                )
                for state in states:
                    state["step"] = step
