"""Running a classifier over tokenised examples: its probabilities, and what its layers did."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .examples import Example, batches_by_length, collate

DIAGNOSTICS = ("budget", "attention_entropy", "score_dispersion", "token_scale", "context_scale")


def is_multi_label(config: Any) -> bool:
    return config.problem_type == "multi_label_classification"


def position_limit(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def probabilities(logits: Any, multi_label: bool) -> np.ndarray:
    scores = torch.as_tensor(logits).double()
    return (scores.sigmoid() if multi_label else scores.softmax(-1)).numpy()


def forward_batches(model: Any, examples: Sequence[Example], detailed: bool) -> Iterator[tuple[list[int], Tensor, Any]]:
    """For each batch: its indices among the examples, its mask, and the model's output."""
    tokens = 2048 if model.device.type == "cpu" else 32768
    details = {"output_budgets": True, "output_diagnostics": True} if detailed else {}
    # A causal classifier reads the last token that is not its padding token. Without one it can take no padding.
    padding = model.config.get_text_config().pad_token_id
    if model.config.model_type == "tca":  # which goes by the mask alone
        padding = 0
    lengths = [len(example["input_ids"]) for example in examples]
    for indices in batches_by_length(lengths, tokens, most=1 if padding is None else None):
        limit = 0 if padding is None else position_limit(model.config)
        batch = collate([examples[index] for index in indices], limit)
        batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, padding or 0)
        inputs = {name: tensor.to(model.device) for name, tensor in batch.items() if name != "labels"}
        with torch.inference_mode():
            yield indices, inputs["attention_mask"], model(**inputs, **details)


def classify(model: Any, examples: Sequence[Example], diagnose: bool = False) -> tuple[np.ndarray, dict[str, float]]:
    """The probabilities of each label, in the examples' order, and on request the diagnostics of each layer."""
    logits, totals = torch.empty(len(examples), model.config.num_labels), []
    for indices, mask, output in forward_batches(model, examples, diagnose):
        logits[indices] = output.logits.float().cpu()
        if diagnose:
            totals.append(diagnostic_totals(output, mask))
    return probabilities(logits, is_multi_label(model.config)), diagnostic_means(torch.cat(totals)) if totals else {}


def diagnostic_totals(output: Any, mask: Tensor) -> Tensor:
    """Each row's sums over its real tokens, as [batch, layers, diagnostics + 1]. The last is the number of tokens."""
    layers = [
        torch.cat([budget[..., None], signals[..., :1], others, torch.ones_like(others[..., :1])], -1)
        for budget, signals, others in zip(output["budgets"], output["signals"], output["diagnostics"], strict=True)
    ]
    return (torch.stack(layers, 1).detach() * mask[:, None, :, None]).sum(2)


def diagnostic_means(totals: Tensor) -> dict[str, float]:
    """The means over tokens, named as in `budget_layer_0`."""
    sums = totals.cpu().double().sum(0)
    means = (sums[:, :-1] / sums[:, -1:].clamp(min=1)).tolist()
    return {f"{name}_layer_{n}": row[i] for i, name in enumerate(DIAGNOSTICS) for n, row in enumerate(means)}


def mean_budgets(metrics: dict[str, float], prefix: str = "") -> list[float]:
    """The mean budget of each layer, out of metrics that hold the diagnostics."""
    name = f"{prefix}budget_layer_"
    return [metrics[f"{name}{layer}"] for layer in range(sum(key.startswith(name) for key in metrics))]
