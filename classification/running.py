"""Running a classifier over tokenised examples: its probabilities, and what its layers did."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.inference import batches_by_length
from ..common.loading import Config, Model, position_limit
from .examples import Example, pad

CPU_PADDING = 200  # tokens in a batch. More of it costs more than another batch does.


def is_multi_label(config: Config) -> bool:
    """Everything after training asks this. For a table, `labels.read_labels` decides it."""
    return config.problem_type == "multi_label_classification"


def has_budgets(model: Model) -> bool:
    """Whether it has a gate, and so can return budgets and diagnostics."""
    return hasattr(model, "calibrate")


def probabilities(logits: Tensor | np.ndarray, config: Config) -> np.ndarray:
    scores = torch.as_tensor(logits).double().cpu()
    return (scores.sigmoid() if is_multi_label(config) else scores.softmax(-1)).numpy()


class LayerMeans(NamedTuple):
    """Means over all real tokens, with a value for each layer."""

    budget: list[float]
    attention_entropy: list[float]
    score_dispersion: list[float]
    token_scale: list[float]
    context_scale: list[float]

    @classmethod
    def from_totals(cls, totals: Tensor) -> "LayerMeans":
        """Given the `layer_totals` of all rows."""
        sums = totals.cpu().double().sum(0)
        tokens = sums[:, -1:].clamp(min=1)
        return cls(*(sums[:, :-1] / tokens).T.tolist())

    def as_metrics(self) -> dict[str, float]:
        """Named as in `budget_layer_0`."""
        return {
            f"{name}_layer_{layer}": value
            for name, values in self._asdict().items()
            for layer, value in enumerate(values)
        }


def layer_totals(output: Any, mask: Tensor) -> Tensor:
    """[rows, layers, 6]: each row's sums of the five figures of `LayerMeans`, and then its number of tokens."""
    layers = []
    for budget, signals, diagnostics in zip(output["budgets"], output["signals"], output["diagnostics"], strict=True):
        entropy = signals[..., 0]
        layers.append(torch.stack([budget, entropy, *diagnostics.unbind(-1), torch.ones_like(budget)], -1))
    return (torch.stack(layers, 1).detach() * mask[:, None, :, None]).sum(2)


class BatchOutput(NamedTuple):
    indices: list[int]  # among the examples
    input_ids: Tensor
    mask: Tensor
    output: Any  # the model's


def forward_batches(model: Model, examples: Sequence[Example], detailed: bool = False) -> Iterator[BatchOutput]:
    """`detailed` asks a model that has budgets for those, and for its diagnostics."""
    details = {"output_budgets": True, "output_diagnostics": True} if detailed else {}
    # Ours goes by the mask alone. A causal classifier reads the last token that is not its padding token, so without
    # such a token it can take no padding.
    padding = 0 if has_budgets(model) else model.config.get_text_config().pad_token_id
    can_pad = padding is not None
    is_cpu = model.device.type == "cpu"
    tokens = 2048 if is_cpu else 32768
    most_padding = CPU_PADDING if is_cpu else tokens
    lengths = [len(example["input_ids"]) for example in examples]
    for indices in batches_by_length(lengths, tokens, None if can_pad else 1, most_padding):
        batch = pad([examples[index] for index in indices], position_limit(model.config) if can_pad else 0)
        batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, padding or 0)
        inputs = {name: tensor.to(model.device) for name, tensor in batch.items()}
        with torch.inference_mode():
            output = model(**inputs, **details)
        yield BatchOutput(indices, inputs["input_ids"], inputs["attention_mask"], output)


def logits_of(model: Model, examples: Sequence[Example]) -> Tensor:
    logits = torch.empty(len(examples), model.config.num_labels)
    for batch in forward_batches(model, examples):
        logits[batch.indices] = batch.output.logits.float().cpu()
    return logits


def classify(model: Model, examples: Sequence[Example]) -> np.ndarray:
    """[examples, labels]: the probability of each label."""
    return probabilities(logits_of(model, examples), model.config)


class Diagnosis(NamedTuple):
    probabilities: np.ndarray
    layers: LayerMeans


def diagnose(model: Model, examples: Sequence[Example]) -> Diagnosis:
    """`classify`, with what the layers did, for a model that has budgets."""
    logits = torch.empty(len(examples), model.config.num_labels)
    totals = []
    for batch in forward_batches(model, examples, detailed=True):
        logits[batch.indices] = batch.output.logits.float().cpu()
        totals.append(layer_totals(batch.output, batch.mask))
    return Diagnosis(probabilities(logits, model.config), LayerMeans.from_totals(torch.cat(totals)))
