"""What both models are built on. This file travels with every checkpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel
from transformers.utils import logging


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
        (result[0] if isinstance(result, tuple) else result)._after_loading()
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
        """Load another architecture's checkpoint, in which only weights with one of `new` in their name may lack."""
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # transformers would warn of the new weights
        try:
            options = {"dtype": torch.float32, "use_safetensors": None, "ignore_mismatched_sizes": True, **loading}
            model, report = cls.from_pretrained(name, config=config, output_loading_info=True, **options)
        finally:
            logging.set_verbosity(verbosity)
        unloaded = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
        if missing := sorted(key for key in unloaded if not any(part in key for part in new)):
            raise ValueError(f"{name} lacks {len(missing)} weights that this config needs, such as {missing[0]}.")
        return model

    def _after_loading(self) -> None:
        """Restore state that loading resets."""

    def _output_flag(self, name: str, value: bool | None) -> bool:
        return getattr(self.config, name) if value is None else value

    def _finish(self, output: Any, return_dict: bool | None) -> Any:
        return output if self._output_flag("return_dict", return_dict) else output.to_tuple()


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


class Dropout(nn.Dropout):
    """Dropout that, on a CPU, cuts each 64-bit random number into four decisions: drawing them is most of its cost."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0 or input.device.type != "cpu" or torch.compiler.is_compiling():
            return super().forward(input)
        count = input.numel()
        bits = torch.empty((count + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        keep = bits[:count].view(input.shape).ge_(dropped - 2**15)
        return (input * keep.to(input.dtype)).mul_(2**16 / (2**16 - dropped))
