"""What a language model's run has learned: figures to set beside its perplexity, and the same in words."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from ...common.hardware import own_random_numbers
from ...common.loading import Model, load_model
from ...errors import option
from ...memory import MemoryModel, ValueProbe, abilities, forgetting_curve
from ...modeling_common import IGNORED, next_token_targets
from ...modeling_limited import LimitedMemoryForCausalLM
from ...modeling_wmgpt2 import WMGPT2ForCausalLM
from ..recipe import Start
from ..results import Metrics
from .corpus import collate_blocks

SAMPLE_TOKENS = 8192  # of the validation text, for the context's gain, the span and whether θ settled
BATCH_TOKENS = 2048
NUDGE = 1.1  # θ has settled if multiplying or dividing it by this …
NEGLIGIBLE_GAIN = 0.01  # … lowers the objective by less than this many nats
FAR_WORSE = 1.25  # times the starting model's perplexity
HARDLY_BETTER = 0.9  # times a unigram model's


class Batch(NamedTuple):
    ids: Tensor
    targets: Tensor  # the token that follows each, or IGNORED


@torch.no_grad()
def measure_learning(saved: Path, start: Start | None, train: Any, validation: Any, device: torch.device) -> Metrics:
    """The figures of a saved model, given the checkpoint that it started from and its blocks of tokens."""
    model = load_model(AutoModelForCausalLM, saved).to(device)
    blocks = min(len(validation), math.ceil(SAMPLE_TOKENS / model.config.context))
    sample = list(batches(validation.select(np.linspace(0, len(validation) - 1, blocks, dtype=int)), device))
    with_context = _cross_entropy(model, sample)
    figures = {
        "unigram_perplexity": unigram_perplexity(train, validation, model.config.get_text_config().vocab_size),
        "context_gain": (_cross_entropy_without_context(model, sample) - with_context) / math.log(2),
    }
    if abilities(model.config).is_trainable:
        figures["memory_span"] = memory_spans(model, sample).mean().item()
        figures["decay_settled"] = float(_has_settled(model, sample, with_context))
    if start is not None:
        at_start = _cross_entropy(_as_it_was(start).to(device), batches(validation, device))
        figures["start_perplexity"] = math.exp(min(at_start, 700))
    return figures


def _as_it_was(start: Start) -> Model:
    if start.config.model_type == "gpt2":
        return WMGPT2ForCausalLM.from_gpt2(start.name, revision=start.revision, memory_noise=False)
    model = start.model(AutoModelForCausalLM)
    return model if isinstance(model, MemoryModel) else LimitedMemoryForCausalLM.from_model(model, memory_noise=False)


def batches(blocks: Any, device: torch.device) -> Iterator[Batch]:
    for rows in blocks.iter(max(1, BATCH_TOKENS // len(blocks[0]["input_ids"]))):
        batch = collate_blocks([{"input_ids": row} for row in rows["input_ids"]])
        yield Batch(batch["input_ids"].to(device), next_token_targets(batch["labels"], None).to(device))


def _cross_entropy(model: Model, text: Iterable[Batch]) -> float:
    """In nats a token, with the same noise at every call."""
    total = 0.0
    tokens = 0
    with own_random_numbers(0, model.device):
        for ids, targets in text:
            output = model(
                ids, labels=ids, shift_labels=targets, num_items_in_batch=1, skip_logits=True, use_cache=False
            )
            total += output.loss.item()
            tokens += int((targets != IGNORED).sum())
    return total / tokens


def _cross_entropy_without_context(model: Model, sample: list[Batch]) -> float:
    """The better of two ways to show each token without its context: alone, or after an unrelated token.

    Alone is fairest to most models, but GPT-2 predicts very badly at its first position.
    """
    alone, after_unrelated = [], []
    for batch in sample:
        scored = batch.targets != IGNORED
        ids = batch.ids[scored][:, None]
        targets = batch.targets[scored][:, None]
        alone.append(Batch(ids, targets))
        unrelated = ids.roll(len(ids) // 2, 0)
        after_unrelated.append(Batch(torch.cat([unrelated, ids], 1), F.pad(targets, (1, 0), value=IGNORED)))
    return min(_cross_entropy(model, alone), _cross_entropy(model, after_unrelated))


def unigram_perplexity(train: Any, validation: Any, vocab_size: int) -> float:
    """That of the training text's token frequencies, with one added to each count."""

    def counts(blocks: Any, first_position: int) -> np.ndarray:
        total = np.zeros(vocab_size)
        for rows in blocks.iter(1000):
            tokens = np.concatenate([row[first_position:] for row in rows["input_ids"]])
            total += np.bincount(tokens, minlength=vocab_size)
        return total

    smoothed = counts(train, 0) + 1
    predicted = counts(validation, 1)  # nothing predicts a block's first token
    return math.exp(-np.average(np.log(smoothed / smoothed.sum()), weights=predicted))


def memory_spans(model: Model, sample: Iterable[Batch]) -> Tensor:
    """[layers, heads]: the distance at which the noise's variance reaches that of the head's values in the sample.

    θ alone does not give this, since a head with larger values can read them through more noise.
    """
    config = model.config
    variances = []
    tokens = []
    with own_random_numbers(0, model.device):
        for ids, targets in sample:
            probe = ValueProbe(counted=targets != IGNORED, lifts_limit=False)
            model.probe_values(ids, probe)
            variances.append(probe.statistics().variance)
            tokens.append(probe.counted.sum())
    shares = torch.stack(tokens) / torch.stack(tokens).sum()
    variance = (torch.stack(variances) * shares[:, None, None]).sum(0)
    if config.relative_noise:
        variance = variance / model.memory_owner().memory.value_variance
    return forgetting_curve(config).span(model.decay_rates(), variance, config.context)


def _has_settled(model: Model, sample: list[Batch], present_cross_entropy: float) -> bool:
    """Whether θ is where the objective wants it. That θ has stopped shows nothing: its learning rate has run out."""
    penalty = model.config.precision_penalty
    decay = model.decay_rates()
    present = present_cross_entropy + penalty * model.precision_cost().item()
    nudged = []
    for factor in (NUDGE, 1 / NUDGE):
        model.memory_owner().memory.set(decay * factor)
        nudged.append(_cross_entropy(model, sample) + penalty * model.precision_cost().item())
    model.memory_owner().memory.set(decay)
    return present - min(nudged) < NEGLIGIBLE_GAIN


def summary(metrics: Metrics, frozen: bool = False, context: int | None = None) -> list[str]:
    """A run's validation metrics as sentences."""
    perplexity = f"Validation perplexity is {metrics['perplexity']:,.1f}."
    if "context_gain" not in metrics:  # a run folder of format 1
        return [perplexity]
    if "start_perplexity" in metrics:
        reference = f"The starting model had {metrics['start_perplexity']:,.1f}."
    else:
        reference = f"A unigram model has {metrics['unigram_perplexity']:,.1f}."
    lines = [
        f"{perplexity} {reference}",
        f"Context helps by {metrics['context_gain']:.2f} bits a token, beyond the last token alone.",
    ]
    if "memory_span" in metrics:
        span = metrics["memory_span"]
        reach = f"the whole context of {context} tokens" if span == context else f"{span:.1f} tokens"
        lines.append(
            f"The memory spans {reach}, with a mean θ of "
            f"{metrics['decay_mean']:.3g} and a precision cost of {metrics['precision_cost']:,.4g}."
        )
        if frozen:
            lines.append("θ was frozen.")
        elif metrics["decay_settled"]:
            lines.append("θ has settled: a change of 10% would gain next to nothing.")
        else:
            lines.append(
                "θ has not settled: a change of 10% would still lower the loss. Train longer to let λ decide it."
            )
    return lines


def failure(metrics: Metrics) -> str | None:
    """What went wrong and its remedy, if the model is much worse than it should be."""
    perplexity = metrics["perplexity"]
    if perplexity > FAR_WORSE * metrics.get("start_perplexity", math.inf):
        return (
            f"The model ended far worse than it began: perplexity {perplexity:,.1f} against "
            f"{metrics['start_perplexity']:,.1f}. If the noise did it, lower {option('penalty')}, "
            f"{option('decay_learning_rate')} (0 freezes θ) or initial_decay. Otherwise lower "
            f"{option('learning_rate')} or {option('epochs')}."
        )
    unigram = metrics.get("unigram_perplexity", math.inf)
    if perplexity > HARDLY_BETTER * unigram:
        verdict = "worse" if perplexity > unigram else "hardly better"
        return (
            f"The model is {verdict} than a unigram model: perplexity {perplexity:,.1f} against {unigram:,.1f}. "
            f"Train for more steps or on more text, or lower {option('learning_rate')} "
            f"or {option('decay_learning_rate')}."
        )
    return None
