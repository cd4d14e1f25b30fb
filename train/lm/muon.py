"""Muon for the matrices of WMGPT2's blocks, with AdamW for every other weight, as one optimiser.

Muon (Jordan et al. 2024) replaces a matrix's momentum by the nearest orthogonal matrix. `torch.optim.Muon` always does
that in bf16, which is ten times slower on a CPU without those instructions, and cannot treat Q, K and V apart.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ...common.hardware import fast_at_bf16
from ...modeling_wmgpt2 import VALUE_GAIN

MOMENTUM = 0.9
ADAM_SIZE = 0.2  # the usual RMS of an AdamW update. Muon's is scaled to it, so that one learning rate serves both.
NARROWEST = 128  # That scale shrinks with a matrix's size, and below this size it would make learning slow.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # each round maps a singular value s to a·s + b·s³ + c·s⁵
ROUNDS = 5

# The matrices of a block. Each is made of parts side by side, and a part that starts larger takes larger steps.
PART_GAINS = {
    "attn.c_attn.weight": (1.0, 1.0, VALUE_GAIN),
    "attn.c_proj.weight": (1 / VALUE_GAIN,),
    "mlp.c_fc.weight": (1.0,),
    "mlp.c_proj.weight": (1.0,),
}


def orthogonalised(matrices: Tensor) -> Tensor:
    """A batch of matrices with their singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices.float()
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-30)
    if fast_at_bf16(x.device):
        x = x.bfloat16()
    a, b, c = NEWTON_SCHULZ
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _muon_direction(momentum: Tensor, gains: tuple[float, ...]) -> Tensor:
    if hasattr(momentum, "full_tensor"):  # FSDP keeps a shard in each process
        from torch.distributed.tensor import distribute_tensor

        unsharded = _muon_direction(momentum.full_tensor(), gains)
        sharded: Any = momentum
        return distribute_tensor(unsharded, sharded.device_mesh, sharded.placements, src_data_rank=None)
    parts = orthogonalised(torch.stack(momentum.chunk(len(gains), 1)))
    size = ADAM_SIZE * max(*parts.shape[1:], NARROWEST) ** 0.5
    return torch.cat([part * (size * gain) for part, gain in zip(parts, gains, strict=True)], 1)


class MuonAdamW(torch.optim.Optimizer):
    """Muon for the groups that have `part_gains`, and fused AdamW for the others.

    Args:
        decayed: the names of the weights that weight decay applies to.
    """

    def __init__(
        self,
        model: nn.Module,
        decayed: Collection[str],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> None:
        members = defaultdict(list)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                gains = PART_GAINS.get(".".join(name.split(".")[-3:]))
                members[gains, weight_decay if name in decayed else 0.0].append(weight)
        groups = [
            {"params": weights, "part_gains": gains, "weight_decay": decay}
            for (gains, decay), weights in members.items()
        ]
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0, "part_gains": None, "fused": True}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["part_gains"] is None:
                self._adamw_step(weights, group)
            else:
                self._muon_step(weights, group)
        return loss

    def _muon_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            nesterov = weight.grad.lerp(state["momentum"], MOMENTUM)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(_muon_direction(nesterov, group["part_gains"]), alpha=group["lr"])

    def _adamw_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=weight.device)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
        adamw(
            weights,
            grads=[weight.grad for weight in weights],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
