"""What both models are built on. This file is copied into checkpoints."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import logging

IGNORED = -100  # a label that is not scored


@contextmanager
def no_conversion_on_the_hub() -> Iterator[None]:
    """Otherwise transformers has the Hub open a pull request on any repository that lacks safetensors."""
    switch = "DISABLE_SAFETENSORS_CONVERSION"
    before = os.environ.get(switch)
    os.environ[switch] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(switch, None)
        else:
            os.environ[switch] = before


class CogformersModel(PreTrainedModel):
    """A model that by default loads no pickles, and is private when first pushed."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: Any) -> None:
        config.check()
        super().__init__(config)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        with no_conversion_on_the_hub():
            result = super().from_pretrained(*args, **{"use_safetensors": True, **kwargs})
        model = result[0] if isinstance(result, tuple) else result  # with output_loading_info it is a pair
        model._after_loading()
        return result

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **kwargs: Any) -> Any:
        return super().push_to_hub(repo_id, private=private, **kwargs)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        private = {"private": True} if kwargs.get("push_to_hub") else {}
        # An old BERT's names, such as LayerNorm.gamma, would come back, and Trainer would resume without those weights.
        return super().save_pretrained(*args, **private | {"save_original_format": False} | kwargs)

    @classmethod
    def _take_loading_options(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        """Remove the keywords that are not config fields, and return them."""
        fields = {*dir(cls.config_class), *cls.config_class.attribute_map} - {"dtype"}
        return {key: keywords.pop(key) for key in list(keywords) if key not in fields}

    @classmethod
    def _from_foreign(cls, name: str, config: Any, new: tuple[str, ...], **loading: Any) -> Any:
        """Load another architecture's checkpoint, which may lack only the weights with one of `new` in their name."""
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # transformers would warn of the new weights
        try:
            options = {"dtype": torch.float32, "use_safetensors": None, "ignore_mismatched_sizes": True, **loading}
            model, report = cls.from_pretrained(name, config=config, output_loading_info=True, **options)
        finally:
            logging.set_verbosity(verbosity)
        unloaded = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
        missing = sorted(key for key in unloaded if not any(part in key for part in new))
        if missing:
            raise ValueError(f"{name} lacks {len(missing)} weights that this config needs, such as {missing[0]}.")
        return model

    def _after_loading(self) -> None:
        """Restore state that loading resets."""

    def _output_flag(self, name: str, value: bool | None) -> bool:
        return getattr(self.config, name) if value is None else value

    def _finish(self, output: Any, return_dict: bool | None) -> Any:
        return output if self._output_flag("return_dict", return_dict) else output.to_tuple()


def sharing_weights(model: Any, config: Any = None) -> Any:
    """A copy of a model that has the same tensors, and another config if one is given."""
    kept: dict[int, Any] = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    if config is not None:
        kept[id(model.config)] = config
    return copy.deepcopy(model, kept)


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def embed(embeddings: nn.Module, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("Pass either input_ids or inputs_embeds.")
    return embeddings(input_ids) if inputs_embeds is None else inputs_embeds


def token_positions(real: Tensor) -> Tensor:
    """Each token's place among the real tokens of its row, so that padding on either side changes nothing."""
    return (real.cumsum(-1) - 1).clamp(min=0)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, **options: Any) -> Tensor:
    """PyTorch's fused attention. Not cuDNN's: under a mask, its gradients can be NaN when scores are far below 0."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return nn.functional.scaled_dot_product_attention(q, k, v, visible, **options)


class Layout(NamedTuple):
    """Where the tokens of padded or packed rows stand. Both fields are [batch, keys]."""

    groups: Tensor  # A token sees its own group only. Padding is a group too, so that no softmax is empty.
    positions: Tensor  # Distances are differences of these. A text's first token has 0.


def find_layout(batch: int, keys: int, attention_mask: Tensor | None, position_ids: Tensor | None) -> Layout | None:
    """The layout of padded or packed rows, or None for plain ones. `keys` counts cached tokens too."""
    if attention_mask is not None:
        if attention_mask.shape != (batch, keys):
            shape = list(attention_mask.shape)
            raise ValueError(f"attention_mask must be {[batch, keys]}, cached tokens included, not {shape}.")
        real = attention_mask.bool()
        return Layout(real.long(), token_positions(real))
    if position_ids is not None and position_ids.shape[-1] == keys:
        starts_text = position_ids.diff(prepend=position_ids[:, :1] - 1) != 1
        places = torch.arange(keys, device=position_ids.device)
        text_start = (places * starts_text).cummax(-1).values
        return Layout(starts_text.cumsum(-1).expand(batch, -1), (places - text_start).expand(batch, -1))
    return None


def none_if_unpadded(layout: Layout | None) -> Layout | None:
    """None if each row is one text, which is faster. Only a CPU looks, since a GPU would stall for the answer."""
    if layout is None or layout.groups.device.type != "cpu" or torch.compiler.is_compiling():
        return layout
    return None if bool((layout.groups == layout.groups[:, :1]).all()) else layout


def plain_layout(batch: int, keys: int, device: torch.device) -> Layout:
    positions = torch.arange(keys, device=device).expand(batch, -1)
    return Layout(torch.zeros_like(positions), positions)


def visibility(
    start: int, stop: int, layout: Layout | None, device: torch.device, reach: int | None = None
) -> tuple[Tensor, Tensor]:
    """Which keys the queries at `start:stop` see, and how far back they lie. Both are [batch or 1, 1, q, stop]."""
    index = torch.arange(stop, device=device)
    distance = (index[start:, None] - index)[None, None]
    visible = distance >= 0
    if reach is not None:
        visible = visible & (distance < reach)
    if layout is not None:
        groups = layout.groups[:, None, :stop]
        positions = layout.positions[:, None, :stop]
        visible = visible & (groups[..., start:, None] == groups[..., None, :])
        distance = positions[..., start:, None] - positions[..., None, :]
    return visible, distance.clamp(0, stop - 1)


def next_token_targets(labels: Tensor, attention_mask: Tensor | None) -> Tensor:
    """What each position must predict. Padding neither predicts nor is predicted."""
    targets = labels[:, 1:]
    if attention_mask is not None:
        real = attention_mask[:, -labels.shape[1] :].to(labels.device).bool()
        targets = targets.masked_fill(~(real[:, 1:] & real[:, :-1]), IGNORED)
    return nn.functional.pad(targets, (0, 1), value=IGNORED)


@dataclass
class LanguageModelOutput(CausalLMOutputWithPast):
    """Beside the usual fields, and only on request: each position's cross-entropy, and the precision cost."""

    token_losses: Tensor | None = None
    precision_cost: Tensor | None = None


def cache_of(output: Any) -> Cache | None:
    """By its type, since its field has another name from transformers 5.24."""
    return next((field for field in output.values() if isinstance(field, Cache)), None)


def targets_of(labels: Tensor | None, attention_mask: Tensor | None, shift_labels: Tensor | None) -> Tensor | None:
    if labels is None:
        return None
    return next_token_targets(labels, attention_mask) if shift_labels is None else shift_labels


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The sum, and that of each position."""
    rows = at_least_fp32(logits.flatten(0, 1))
    token_losses = nn.functional.cross_entropy(rows, targets.flatten().to(rows.device), reduction="none")
    return token_losses.sum(), token_losses.view_as(targets)


def mean_loss(total: Tensor, targets: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Trainer passes the number of tokens in the whole step."""
    count = (targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
    return total / torch.as_tensor(count).to(total.device).clamp(min=1).squeeze()
