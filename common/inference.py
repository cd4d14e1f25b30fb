"""Fast inference: a copy of a model with faster layers, where that is known to be safe, and well-filled batches."""

import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ..modeling_common import sharing_weights
from .loading import Model

# These only ever call their linear layers. Others, such as Mamba and RWKV, also read or rewrite those layers' weights.
ONLY_CALL_LINEAR_LAYERS = (
    *("wmgpt2", "gpt2", "gpt_neox", "opt", "llama", "mistral", "qwen2", "qwen3"),
    *("tca", "bert", "roberta", "xlm-roberta", "distilbert", "mpnet"),
)
REWRITE_THEIR_WEIGHTS = ("rwkv",)  # at their first call in eval mode
WIDE = 16_384  # outputs of a layer, like the next two
TILE = 512
ALIGNMENT = 64


class FrozenLinear(nn.Module):
    """A linear layer whose weight is cast, and laid out for the processor, once.

    With AVX-512 it runs through oneDNN, since on AMD processors PyTorch's default leaves those instructions unused.
    Without them, the default is a tenth faster.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)
        has_avx512 = weight.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
        is_fp32_or_cast = dtype == torch.float32 or dtype != weight.dtype
        self.packed = has_avx512 and torch.backends.mkldnn.is_available() and is_fp32_or_cast
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 1024)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        if x.device.type == "cpu" and len(self.weight) > WIDE and self.bias is None and not torch.is_grad_enabled():
            return self._in_tiles(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return F.linear(x, self.weight, self.bias)

    def _in_tiles(self, x: Tensor) -> Tensor:
        """For a vocabulary, whose odd size leaves rows unaligned. This is half as fast again as one product."""
        outputs = len(self.weight)
        result = x.new_empty(len(x), math.ceil(outputs / ALIGNMENT) * ALIGNMENT)[:, :outputs]
        for weights, tile in zip(self.weight.split(TILE), result.split(TILE, 1), strict=True):
            torch.mm(x, weights.T, out=tile)
        return result


def _hooks(model: nn.Module) -> list[Any]:
    """The hooks on a model's modules, and any `forward` that was replaced on one of them."""
    found = []
    for module in model.modules():
        found += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if "forward" in vars(module):
            found.append(module.forward)
    return found


def may_replace_layers(model: Model) -> bool:
    """Whether replacing its linear layers bypasses nothing: no hook, no adapter and no code of another party."""
    is_known_code = type(model).__module__.startswith(("transformers.models.", "cogformers."))
    own_hooks = [hook for hook in _hooks(model) if not getattr(hook, "__module__", "").startswith("transformers.")]
    is_plain = not own_hooks and not hasattr(model, "peft_config")
    config = model.config.get_text_config()
    encoder = getattr(config, "pretrained_encoder", None)
    family = config.model_type if encoder is None else encoder["model_type"]
    return is_known_code and is_plain and family in ONLY_CALL_LINEAR_LAYERS


def for_inference(model: Model, dtype: torch.dtype | None = None) -> Model:
    """The model in eval mode. Where `may_replace_layers`, that is a copy whose linear layers compute in `dtype`."""
    config = model.config.get_text_config()
    if config.model_type in REWRITE_THEIR_WEIGHTS:
        return copy.deepcopy(model).eval()
    if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
        copied = sharing_weights(model).eval()
        copied.set_attn_implementation("eager")  # Older versions of transformers let sdpa ignore the soft-cap.
        return copied
    if not may_replace_layers(model):
        return sharing_weights(model).eval() if any(module.training for module in model.modules()) else model
    copied = sharing_weights(model).eval()
    head = copied.get_output_embeddings()
    for parent in list(copied.modules()):
        for name, module in parent.named_children():
            if isinstance(module, NewGELUActivation):
                setattr(parent, name, nn.GELU("tanh"))
            elif type(module) is nn.Linear or isinstance(module, Conv1D):
                weight = module.weight.T if isinstance(module, Conv1D) else module.weight
                if module is head and dtype not in (None, weight.dtype):
                    weight = weight - weight.mean(0)  # the same softmax, from logits that round less
                setattr(parent, name, FrozenLinear(weight, module.bias, dtype or weight.dtype))
    return copied


class Parted(NamedTuple):
    """A causal model in two parts, so that logits can be made a few rows at a time, and only where they are needed.

    Where the head cannot safely be taken off, the body's states are the logits, and the head does nothing.
    """

    body: Model
    head: nn.Module

    @torch.inference_mode()
    def states(self, ids: Tensor, keep: int, **options: Any) -> Tensor:
        """Those at the last `keep` positions, or with 0 at all."""
        if "logits_to_keep" in inspect.signature(self.body.forward).parameters:
            options["logits_to_keep"] = keep
        return self.body(input_ids=ids.contiguous().to(self.body.device), use_cache=False, **options).logits[:, -keep:]


def parted(model: Model, dtype: torch.dtype | None = None) -> Parted:
    """`for_inference`, in two parts."""
    body = for_inference(model, dtype)
    head = body.get_output_embeddings()
    if not isinstance(head, FrozenLinear) or head.bias is not None:  # A temperature must reach a bias too.
        return Parted(body, nn.Identity())
    body.set_output_embeddings(nn.Identity())
    return Parted(body, head)


@contextmanager
def in_training_precision(model: Model, bf16: bool) -> Iterator[Model]:
    """`for_inference`, for outputs that only feed training, and so need be no more exact than it is."""
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        yield for_inference(model, torch.bfloat16 if bf16 else None)


def batches_by_length(
    lengths: Sequence[int], size: int, most_rows: int | None = None, most_padding: float = math.inf
) -> Iterator[list[int]]:
    """Indices in batches of similar length, longest first. A batch's rows times its longest length is about `size`."""
    order = np.argsort(-np.asarray(lengths), kind="stable")
    falling = np.asarray(lengths)[order]
    start = 0
    while start < len(order):
        longest = max(falling[start], 1)
        rows = min(max(1, size // longest), most_rows or len(order))
        padding = (falling[start] - falling[start : start + rows]).cumsum()
        rows = int((padding <= most_padding).sum())
        yield order[start : start + rows].tolist()
        start += rows
