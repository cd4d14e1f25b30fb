"""A pretrained encoder under the classifier's layers, as transformers' own model. It is copied into checkpoints."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from .configuration import TCAConfig
from .modeling_common import no_conversion_on_the_hub, token_positions

HEAD_SIZE = 64
# These describe the encoder's checkpoint or its old task, and not its architecture.
NOT_KEPT = ("architectures", "auto_map", "dtype", "id2label", "label2id", "problem_type", "transformers_version")


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether it is of a family that reads a text in both directions, as BERT does."""
    decodes = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not decodes


def _without_pooler(encoder: PreTrainedModel) -> PreTrainedModel:
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    return encoder


def build_encoder(config: TCAConfig) -> PreTrainedModel:
    return _without_pooler(AutoModel.from_config(config.encoder_config(), trust_remote_code=False))


def load_encoder(name: str, **loading: Any) -> PreTrainedModel:
    options = {"dtype": torch.float32, "trust_remote_code": False, **loading}
    config = AutoConfig.from_pretrained(name, **options)
    if not is_encoder(config):
        raise ValueError(f"{name} is no encoder such as BERT or RoBERTa: its model_type is {config.model_type!r}.")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # transformers would warn of the old head and the pooler
    try:
        with no_conversion_on_the_hub():
            encoder, report = AutoModel.from_pretrained(name, output_loading_info=True, **options)
    finally:
        logging.set_verbosity(verbosity)
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler"))
    if missing:
        raise ValueError(f"{name} lacks {len(missing)} weights that its config needs, such as {missing[0]}.")
    return _without_pooler(encoder)


def first_position(encoder: PreTrainedModel) -> int:
    """RoBERTa, XLM-R and MPNet count positions from just after their padding token's id."""
    padding = getattr(getattr(encoder, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


def fields_on_top(encoder: PreTrainedModel) -> dict[str, Any]:
    """The fields of a `TCAConfig` for two slim layers on this encoder."""
    config = encoder.config
    width = config.hidden_size
    kept = {name: value for name, value in config.to_dict().items() if name not in NOT_KEPT and name[0] != "_"}
    return {
        "pretrained_encoder": kept,
        "vocab_size": config.vocab_size,
        "pad_token_id": config.pad_token_id,
        "max_position_embeddings": config.max_position_embeddings - first_position(encoder),
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": config.num_attention_heads if width % HEAD_SIZE else width // HEAD_SIZE,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }


def run_encoder(encoder: PreTrainedModel, words: Tensor, real: Tensor, types: Tensor, positions: Tensor) -> Tensor:
    inputs = {"attention_mask": real.long(), "position_ids": positions + first_position(encoder)}
    if getattr(encoder.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = types
    return encoder(inputs_embeds=words, **inputs, return_dict=True).last_hidden_state


@torch.no_grad()
def check_copy(copy: PreTrainedModel, original: PreTrainedModel, name: str) -> None:
    """Refuse a family for which `run_encoder` does not give what the model gives by itself."""
    ids = torch.arange(5, 13, device=original.device)[None] % original.config.vocab_size
    ids = ids[:, ids[0] != original.config.pad_token_id] if original.config.pad_token_id is not None else ids
    real = torch.ones_like(ids, dtype=torch.bool)
    ours = run_encoder(copy, copy.get_input_embeddings()(ids), real, torch.zeros_like(ids), token_positions(real))
    theirs = original(input_ids=ids, return_dict=True).last_hidden_state
    if (ours - theirs).norm() > 100 * torch.finfo(theirs.dtype).eps * theirs.norm():
        raise ValueError(f"{name} cannot be used: its family, {original.config.model_type}, embeds tokens its own way.")


class Pair(NamedTuple):
    """The tokens of each text of a pair, as [batch, length] masks. Both have the row's first token."""

    first: Tensor
    second: Tensor


def texts_of_pairs(input_ids: Tensor | None, real: Tensor, config: TCAConfig) -> Pair:
    if input_ids is None:
        raise ValueError("A pair is divided at its separator token, so pass input_ids beside inputs_embeds.")
    is_separator = input_ids.eq(config.sep_token_id or 0).long()
    is_second = is_separator.cumsum(1) > is_separator
    is_doubled = (is_separator * F.pad(is_separator[:, :-1], (1, 0))).bool()  # RoBERTa puts two between the texts.
    is_start = real.long().cumsum(1) == 1
    return Pair(real & ~is_second, real & (is_start | (is_second & ~is_doubled)))


def read_apart(encoder: PreTrainedModel, words: Tensor, pair: Pair) -> Tensor:
    """Each token's state when the encoder sees only that token's own text."""
    batch, length, width = words.shape
    own = torch.cat(pair)
    # Each text moves to the left of a row of its own, since some families measure distance in places.
    places = token_positions(own)[..., None].expand(-1, -1, width)
    moved = words.new_zeros(2 * batch, length, width).scatter_add(1, places, torch.cat([words, words]) * own[..., None])
    real = torch.arange(length, device=own.device) < own.sum(1, keepdim=True)
    types = torch.zeros_like(real, dtype=torch.long)
    states = run_encoder(encoder, moved, real, types, token_positions(real)).gather(1, places)
    return torch.where(pair.first[..., None], states[:batch], states[batch:])
