"""Cross-entropy straight from hidden states, without full fp32 logits. This file travels with every checkpoint."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

IGNORED = -100


def next_token_targets(labels: Tensor, attention_mask: Tensor | None) -> Tensor:
    """What each position must predict. Padding neither predicts nor is predicted."""
    targets = labels[:, 1:]
    if attention_mask is not None:
        real = attention_mask[:, -labels.shape[1] :].to(labels.device).bool()
        targets = targets.masked_fill(~(real[:, 1:] & real[:, :-1]), IGNORED)
    return torch.nn.functional.pad(targets, (0, 1), value=IGNORED)


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of `hidden @ weight.T`, and each position's share of it (not differentiable)."""
    device = hidden.device.type
    mixed = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if mixed else hidden.dtype
    with torch.autocast(device, enabled=False):
        total, losses = _HeadLoss.apply(
            hidden.flatten(0, -2).to(dtype), weight, targets.flatten(), torch.is_grad_enabled()
        )
    return total, losses.view(targets.shape)


def _chunk_loss(hidden: Tensor, tiles: list[Tensor], targets: Tensor) -> tuple[Tensor, Iterator[Tensor]]:
    """Each token's loss, and the gradient of its logits (softmax − one-hot), one tile of the vocabulary at a time."""
    exact, size = torch.promote_types(hidden.dtype, torch.float32), len(tiles[0])
    home = targets[:, None] // size  # the tile that holds the target, which is none for an ignored token
    columns = [(targets[:, None] % size).clamp(max=len(tile) - 1) for tile in tiles]
    softmaxes, log_sums, target_logits = [], [], []
    for tile, column in zip(tiles, columns, strict=True):
        logits = hidden @ tile.T
        softmax = logits.softmax(-1, dtype=exact)
        log_sums.append(logits.amax(-1, keepdim=True) - softmax.amax(-1, keepdim=True).log())
        target_logits.append(logits.gather(1, column))
        softmaxes.append(logits.copy_(softmax))
    scored, log_sum = home >= 0, torch.cat(log_sums, 1).logsumexp(1, keepdim=True)
    losses = (log_sum - torch.cat(target_logits, 1).gather(1, home.clamp(min=0))) * scored

    def gradients() -> Iterator[Tensor]:
        at_target = (-losses).expm1().to(hidden.dtype)
        for index, column in enumerate(columns):
            gradient = softmaxes.pop(0).mul_(((log_sums[index] - log_sum).exp() * scored).to(hidden.dtype))
            yield gradient.scatter_(1, column, at_target.where(home == index, gradient.gather(1, column)))

    return losses[:, 0], gradients()


class _HeadLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, a chunk of tokens at a time, so that no logits are kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        # A CPU wants tiles that stay in its cache, and a GPU wants few launches.
        tokens, words = (16384, 8192) if hidden.is_cuda else (1024, 1024)
        tokens = tokens if hidden.element_size() == 2 else tokens // 4
        # Pretrained GPT-2's logits lie near −100, where bf16 rounds them by up to 0.25. Subtracting the mean row
        # brings them near 0 and leaves the softmax as it is.
        mean = weight.mean(0)
        tiles = [(tile - mean).to(hidden.dtype) for tile in weight.split(words)]
        d_hidden = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
        d_weight = torch.zeros_like(weight) if training and weight.requires_grad else None
        losses = []
        for start in range(0, len(hidden), tokens):
            rows = slice(start, start + tokens)
            loss, gradients = _chunk_loss(hidden[rows], tiles, targets[rows])
            losses.append(loss)
            for index, gradient in enumerate(gradients if training else ()):
                d_hidden[rows] += gradient @ tiles[index]
                if d_weight is not None:
                    d_weight[index * words : (index + 1) * words] += gradient.T @ hidden[rows]
        each = torch.cat(losses)
        ctx.save_for_backward(d_hidden, d_weight)
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        return d_hidden * d_total, None if d_weight is None else d_weight.mul_(d_total), None, None
