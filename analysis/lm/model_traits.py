"""What scoring must find out about any causal model: its window, its start token, and whether it is noisy."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ...common.hardware import own_random_numbers
from ...common.loading import END_OF_TEXT, Config, Model, Tokenizer, end_token, position_limit
from ...configuration import LONGEST_DEFAULT_CONTEXT, WMGPT2Config
from ...errors import InputError, option
from ...memory import abilities
from ..options import PAPER_WINDOW, ScoringOptions


def require_causal(model: Model) -> None:
    config = model.config.get_text_config()
    reads_ahead = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if reads_ahead or not model.can_generate():
        raise InputError(f"Surprisal needs a causal language model, and this is a {type(model).__name__}.")


def window_size(config: Config, options: ScoringOptions) -> int:
    """The tokens that a model reads at once. A window that it cannot read is an error."""
    limit = position_limit(config)
    window = options.window
    if window is None:
        window = getattr(config, "training_context", None) or min(limit, LONGEST_DEFAULT_CONTEXT)
        window = min(window, PAPER_WINDOW) if options.convention == "paper" else window
    if window > limit:
        raise InputError(f"The window ({window}) is longer than the model's context ({limit}).")
    # The last place of a training block has no token to predict, so a new WMGPT2 never learns that position.
    ends_untrained = config.model_type == WMGPT2Config.model_type and window == _trained_positions(config)
    return window - 1 if ends_untrained else window


def require_trained_noise(config: Config, window: int, options: ScoringOptions) -> None:
    trained = _trained_positions(config)
    if abilities(config).is_sampled and window > trained and not options.past_training_context:
        raise InputError(
            f"The window ({window}) is longer than the {trained} tokens that the model was trained on, and "
            f"nothing restrains its noise there. Lower {option('window')}, "
            f"or pass {option('past_training_context', True)}."
        )


def _trained_positions(config: Config) -> int:
    return getattr(config, "training_context", None) or position_limit(config)


def start_token(config: Config, tokenizer: Tokenizer, options: ScoringOptions, vocab_size: int) -> int | None:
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
    if config.model_type == WMGPT2Config.model_type:  # Our training has only the end token between documents.
        candidates = [end_token(tokenizer), *candidates]
    for token in candidates:
        if token is not None and token < vocab_size:
            return token
    raise InputError(
        f"The model has no start token. Name one with {option('start_with')}, or pass {option('start_token', False)}."
    )


def _added_first(tokenizer: Tokenizer) -> int | None:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    is_added = encoded["special_tokens_mask"][:1] == [1]
    return encoded["input_ids"][0] if is_added else None


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a text."""
    tokens = end_token(tokenizer), tokenizer.get_added_vocab().get(END_OF_TEXT)
    return [token for token in tokens if token is not None]


class Noise(NamedTuple):
    present: bool
    differs_by_row: bool  # If not, the rows of a batch are one sample and not several.


@torch.inference_mode()
def find_noise(model: Model, ids: Tensor) -> Noise:
    """Run a model twice on two copies of the same tokens, and see what differs."""

    def differ(one: Tensor, other: Tensor) -> bool:
        rounding = 100 * torch.finfo(torch.float32).eps * one.abs().max().item()  # a GPU may sum in any order
        return not torch.allclose(one, other, rtol=0, atol=rounding, equal_nan=True)

    with own_random_numbers(0, model.device):
        first, second = (model(input_ids=ids.repeat(2, 1).to(model.device), use_cache=False).logits for _ in range(2))
    return Noise(differ(first, second), differ(first[0], first[1]))
