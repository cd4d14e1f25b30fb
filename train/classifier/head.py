"""Fitting a classifier's head on frozen features, so that a random head's gradients never reach the encoder."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...classification.examples import Example, real_tokens
from ...classification.running import forward_batches, probabilities
from ...common.inference import in_training_precision
from ...common.loading import Model

FOLDS = 5
MOST_ROWS = 2000  # More would cost a pass over the data, and fine-tuning soon makes up the difference.
# On the squared weights, beside the summed loss, where a row's features have a mean length of 1.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
# A head at its full size is already sure of the training rows, which leaves fine-tuning nothing to learn from.
START_SCALE = 0.5


class CrossValidation(NamedTuple):
    folds: np.ndarray  # each row's
    probabilities: np.ndarray  # from the head that was fitted without the row's fold


class _Solution(NamedTuple):
    held_out_loss: float
    held_out_logits: Tensor
    weights: Tensor  # [features + 1, labels], fitted on all rows. The last row is the bias.


def needs_fitting(model: Model) -> bool:
    """Whether it has the zero head that `from_encoder` and `reset_head` leave on a pretrained encoder."""
    config = model.config
    is_regression = config.problem_type == "regression" or config.num_labels == 1
    if getattr(config, "pretrained_encoder", None) is None or is_regression or hasattr(model, "peft_config"):
        return False
    return not model.bert.classifier.weight.any()


def fit_head(model: Model, examples: Sequence[Example], bf16: bool = False) -> CrossValidation:
    """Ridge logistic regression, whose penalty is chosen by cross-validation."""
    with in_training_precision(model, bf16) as fast:
        blocks = _features(fast, examples)
    means = [block.mean(0) for block in blocks]
    sizes = [block.var(0, correction=0).sum().sqrt().clamp(min=1e-6) for block in blocks]
    standardised = [(block - mean) / size for block, mean, size in zip(blocks, means, sizes, strict=True)]
    features = F.pad(torch.cat(standardised, 1), (0, 1), value=1)
    labels = torch.from_numpy(np.array([np.asarray(row["labels" if "labels" in row else "label"]) for row in examples]))
    folds = _folds(examples)
    best = _best_solution(model, features, labels, torch.from_numpy(folds))

    weights = START_SCALE * best.weights
    bias = weights[-1]
    heads = [model.bert.classifier, *([model.bert.pair_head] if model.config.pairs_apart else [])]
    parts = weights[:-1].split([len(mean) for mean in means])
    for head, part, mean, size in zip(heads, parts, means, sizes, strict=True):
        head.weight.detach().copy_(part.T / size)
        bias = bias - mean @ part / size
    model.bert.classifier.bias.detach().copy_(bias)
    return CrossValidation(folds, probabilities(best.held_out_logits, model.config))


def _features(model: Model, examples: Sequence[Example]) -> list[Tensor]:
    """What each head reads, as [examples, features]."""
    order = []
    pooled = []
    for batch in forward_batches(model.bert, examples):
        order += batch.indices
        pooled.append(model.pool(batch.output.last_hidden_state, batch.input_ids, batch.mask))
    blocks = [torch.cat(parts).cpu() for parts in zip(*pooled, strict=True) if parts[0] is not None]
    return [block[np.argsort(order)] for block in blocks]


def _folds(examples: Sequence[Example]) -> np.ndarray:
    """Copies of a text share a fold, or each would give the other away."""
    texts: dict[bytes, int] = {}
    numbers = [texts.setdefault(real_tokens(row).tobytes(), len(texts)) for row in examples]
    return np.random.default_rng(0).permutation(len(texts))[numbers] % FOLDS


def _best_solution(model: Model, features: Tensor, labels: Tensor, folds: Tensor) -> _Solution:
    """All fits of one penalty are solved together: one without each fold, and a last one on all rows."""
    rows = torch.arange(len(features))
    is_fitted = folds[:, None] != torch.arange(FOLDS + 1)
    weights = torch.zeros(features.shape[1], FOLDS + 1, model.config.num_labels, requires_grad=True)
    labels_of_each_fit = labels.repeat_interleave(FOLDS + 1, 0)

    def logits() -> Tensor:
        return torch.tensordot(features, weights, 1)

    def losses() -> Tensor:
        each = model.label_loss(logits().flatten(0, 1), labels_of_each_fit, "none")
        return each.view(*is_fitted.shape, -1).sum(-1)

    def solve(penalty: float) -> _Solution:
        optimiser = torch.optim.LBFGS([weights], max_iter=60, history_size=10, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimiser.zero_grad()
            total = ((losses() * is_fitted).sum() + penalty / 2 * weights.square().sum()) / len(features)
            total.backward()
            return total

        optimiser.step(objective)
        with torch.no_grad():
            return _Solution(losses()[rows, folds].mean().item(), logits()[rows, folds], weights[:, -1].clone())

    best = solve(PENALTIES[0])
    for penalty in PENALTIES[1:]:
        solution = solve(penalty)
        if solution.held_out_loss >= best.held_out_loss:
            break
        best = solution
    return best
