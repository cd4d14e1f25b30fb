"""What scoring must find out about any causal model: its window, its start token, and whether it is noisy."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.hardware import own_random_numbers
from ...common.loading import END_OF_TEXT
from ...errors import InputError
from ..options import PAPER_WINDOW, ScoringOptions

LONGEST_DEFAULT_WINDOW = 2048


def window_size(config: Any, options: ScoringOptions) -> int:
    """The tokens that a model reads at once. A window that it cannot read, or was not trained for, is an error."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or sys.maxsize
    trained = getattr(config, "training_context", None)
    if options.window is None:
        default = trained or min(limit, LONGEST_DEFAULT_WINDOW)
        return min(default, PAPER_WINDOW) if options.convention == "paper" else default
    if options.window > limit:
        raise InputError(f"The window ({options.window}) is longer than the model's context ({limit}).")
    is_noisy = getattr(config, "memory_noise", False)
    if is_noisy and options.window > (trained or limit) and not options.past_training_context:
        raise InputError(
            f"The window ({options.window}) is longer than the {trained} tokens that the model was trained on, and "
            "nothing restrains its noise there. Lower --window, or pass --past-training-context."
        )
    return options.window


def start_token(config: Any, tokenizer: Any, options: ScoringOptions, vocab_size: int) -> int | None:
    """The token that the model's documents start with, which is often not the tokenizer's `bos_token`."""
    if not options.start_token:
        return None
    if options.start_with is not None:
        token = tokenizer.get_vocab().get(options.start_with)
        if token is None or token >= vocab_size:
            raise InputError(f"The model has no token {options.start_with!r} to start with.")
        return token
    candidates = [
        _added_first(tokenizer),  # Llama's <s>, and XGLM's </s>
        tokenizer.get_added_vocab().get(END_OF_TEXT),  # Chat models name other tokens, but pretraining had this one.
        tokenizer.bos_token_id,
        tokenizer.cls_token_id,
        tokenizer.eos_token_id,
    ]
    if config.model_type == "wmgpt2":  # Our training puts only the end token between documents.
        candidates = [tokenizer.eos_token_id, tokenizer.sep_token_id, *candidates]
    for token in candidates:
        if token is not None and token < vocab_size:
            return token
    raise InputError("The model has no start token. Name one with --start-with, or pass --no-start-token.")


def _added_first(tokenizer: Any) -> int | None:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    is_added = encoded["special_tokens_mask"][:1] == [1]
    return encoded["input_ids"][0] if is_added else None


def end_tokens(tokenizer: Any) -> list[int]:
    """The tokens that end a text."""
    named = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return [token for token in (named, tokenizer.get_added_vocab().get(END_OF_TEXT)) if token is not None]


class Noise(NamedTuple):
    present: bool
    differs_by_row: bool  # If not, the rows of a batch are one sample and not several.


@torch.inference_mode()
def find_noise(model: Any, ids: Tensor) -> Noise:
    """Run a model twice on two copies of the same tokens, and see what differs."""

    def differ(one: Tensor, other: Tensor) -> bool:
        rounding = 100 * torch.finfo(torch.float32).eps * one.abs().max().item()  # a GPU may sum in any order
        return not torch.allclose(one, other, rtol=0, atol=rounding, equal_nan=True)

    with own_random_numbers(0, model.device):
        first, second = (model(input_ids=ids.repeat(2, 1).to(model.device), use_cache=False).logits for _ in range(2))
    return Noise(differ(first, second), differ(first[0], first[1]))
