"""What a language model's run has learned: figures to set beside its perplexity, and the same in words."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from ...common.hardware import named_device, own_random_numbers
from ...common.loading import load_config, load_model
from ...head_loss import IGNORED, next_token_targets
from ...modeling_wmgpt2 import WMGPT2ForCausalLM
from ..options import LMOptions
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
def measure_learning(saved: Path, options: LMOptions, train: Any, validation: Any) -> dict[str, float]:
    """The figures of a saved model, given the options of its run and its blocks of tokens."""
    model = load_model(AutoModelForCausalLM, saved).to(named_device(options.device))
    blocks = min(len(validation), math.ceil(SAMPLE_TOKENS / model.config.context))
    sample = list(batches(validation.select(np.linspace(0, len(validation) - 1, blocks, dtype=int)), model.device))
    with_context = _cross_entropy(model, sample)
    figures = {
        "unigram_perplexity": unigram_perplexity(train, validation, model.config.vocab_size),
        "context_gain": (_cross_entropy_without_context(model, sample) - with_context) / math.log(2),
    }
    if model.config.memory_noise:
        figures["memory_span"] = memory_spans(model, sample).mean().item()
        figures["decay_settled"] = float(_has_settled(model, sample, with_context))
    if options.from_model is not None:
        start = _as_it_was(options.from_model, options.revision).to(model.device)
        at_start = _cross_entropy(start, batches(validation, model.device))
        figures["start_perplexity"] = math.exp(min(at_start, 700))
    return {f"eval_{name}": value for name, value in figures.items()}


def _as_it_was(name: str, revision: str | None) -> Any:
    if load_config(name, revision=revision).model_type == "gpt2":
        return WMGPT2ForCausalLM.from_gpt2(name, revision=revision, memory_noise=False)
    return load_model(AutoModelForCausalLM, name, revision=revision)


def batches(blocks: Any, device: torch.device) -> Iterator[Batch]:
    for rows in blocks.iter(max(1, BATCH_TOKENS // len(blocks[0]["input_ids"]))):
        batch = collate_blocks([{"input_ids": row} for row in rows["input_ids"]])
        yield Batch(batch["input_ids"].to(device), next_token_targets(batch["labels"], None).to(device))


def _cross_entropy(model: Any, text: Iterable[Batch]) -> float:
    """In nats a token, with the same noise at every call."""
    total, tokens = 0.0, 0
    with own_random_numbers(0, model.device):
        for ids, targets in text:
            output = model(
                ids, labels=ids, shift_labels=targets, num_items_in_batch=1, skip_logits=True, use_cache=False
            )
            total += output.loss.item()
            tokens += int((targets != IGNORED).sum())
    return total / tokens


def _cross_entropy_without_context(model: Any, sample: list[Batch]) -> float:
    """The better of two ways to show each token without its context: alone, or after an unrelated token.

    Alone is fairest to most models, but GPT-2 predicts very badly at its first position.
    """
    alone, after_unrelated = [], []
    for batch in sample:
        scored = batch.targets != IGNORED
        ids, targets = batch.ids[scored][:, None], batch.targets[scored][:, None]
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


def memory_spans(model: Any, sample: Iterable[Batch]) -> Tensor:
    """[layers, heads]: the distance at which the noise's variance reaches that of the head's values in the sample.

    θ alone does not give this, since a head with larger values can read them through more noise.
    """
    config = model.config
    squares: list[Tensor] = []  # the values' squared deviations summed over tokens, for each batch and layer in turn
    tokens = 0

    def record(module: Any, inputs: Any, projected: Tensor) -> None:
        values = projected.unflatten(-1, (3, config.n_head, -1))[:, :, 2]
        squares.append(values[is_token].var(0, correction=0).mean(-1) * is_token.sum())

    hooks = [block.attn.c_attn.register_forward_hook(record) for block in model.transformer.h]
    with own_random_numbers(0, model.device):
        for ids, targets in sample:
            is_token = targets != IGNORED
            tokens += int(is_token.sum())
            model.transformer(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    variance = torch.stack(squares).view(-1, config.n_layer, config.n_head).sum(0) / tokens
    precision_needed = (1 / variance - config.precision_floor).clamp(min=0)
    return (torch.log(config.base_precision / precision_needed) / model.decay_rates()).clamp(0, config.context)


def _has_settled(model: Any, sample: list[Batch], present_cross_entropy: float) -> bool:
    """Whether θ is where the objective wants it. That θ has stopped shows nothing: its learning rate has run out."""
    penalty, decay = model.config.precision_penalty, model.decay_rates()
    present = present_cross_entropy + penalty * model.precision_cost().item()
    nudged = []
    for factor in (NUDGE, 1 / NUDGE):
        model.transformer.memory.set(decay * factor)
        nudged.append(_cross_entropy(model, sample) + penalty * model.precision_cost().item())
    model.transformer.memory.set(decay)
    return present - min(nudged) < NEGLIGIBLE_GAIN


def summary(metrics: Mapping[str, float], frozen: bool = False) -> list[str]:
    """A run's metrics as sentences."""
    perplexity = f"Validation perplexity is {metrics['eval_perplexity']:,.1f}."
    if "eval_context_gain" not in metrics:  # a run folder of format 1
        return [perplexity]
    if "eval_start_perplexity" in metrics:
        reference = f"The starting model had {metrics['eval_start_perplexity']:,.1f}."
    else:
        reference = f"A unigram model has {metrics['eval_unigram_perplexity']:,.1f}."
    lines = [
        f"{perplexity} {reference}",
        f"Context helps by {metrics['eval_context_gain']:.2f} bits a token, beyond the last token alone.",
    ]
    if "eval_memory_span" in metrics:
        lines.append(
            f"The memory spans {metrics['eval_memory_span']:.1f} tokens, with a mean θ of "
            f"{metrics['eval_decay_mean']:.3g} and a precision cost of {metrics['eval_precision_cost']:,.4g}."
        )
        if frozen:
            lines.append("θ was frozen.")
        elif metrics["eval_decay_settled"]:
            lines.append("θ has settled: a change of 10% would gain next to nothing.")
        else:
            lines.append(
                "θ was still moving, so the run's length shaped it as well as λ. Train longer to let it settle."
            )
    return lines


def failure(metrics: Mapping[str, float]) -> str | None:
    """What went wrong and its remedy, if the model is much worse than it should be."""
    perplexity = metrics["eval_perplexity"]
    if perplexity > FAR_WORSE * metrics.get("eval_start_perplexity", math.inf):
        return (
            f"The model ended far worse than it began: perplexity {perplexity:,.1f} against "
            f"{metrics['eval_start_perplexity']:,.1f}. If the noise did it, lower --penalty, --decay-learning-rate "
            "(0 freezes θ) or initial_decay. Otherwise lower --learning-rate or --epochs."
        )
    unigram = metrics.get("eval_unigram_perplexity", math.inf)
    if perplexity > HARDLY_BETTER * unigram:
        verdict = "worse" if perplexity > unigram else "hardly better"
        return (
            f"The model is {verdict} than a unigram model: perplexity {perplexity:,.1f} against {unigram:,.1f}. "
            "Train for more steps or on more text, or lower --learning-rate or --decay-learning-rate."
        )
    return None
