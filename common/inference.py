"""Fast inference: a copy of a model with faster layers, where that is known to be safe, and batches by length."""

import copy
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from .loading import Model

# These only ever call their linear layers. Others, such as Mamba and RWKV, also read or rewrite those layers' weights.
ONLY_CALL_LINEAR_LAYERS = ("wmgpt2", "tca", "gpt2", "gpt_neox", "opt", "llama", "mistral", "qwen2", "qwen3", "bert")
REWRITE_THEIR_WEIGHTS = ("rwkv",)  # at their first call in eval mode


class FrozenLinear(nn.Module):
    """A linear layer whose weight is cast, and laid out for the processor, once.

    On a CPU it runs through oneDNN, which on AMD processors is twice as fast in fp32 as PyTorch's default.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)
        on_x86 = weight.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        is_fp32_or_cast = dtype == torch.float32 or dtype != weight.dtype
        self.packed = on_x86 and torch.backends.mkldnn.is_available() and is_fp32_or_cast
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 1024)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)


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
    return is_known_code and is_plain and model.config.get_text_config().model_type in ONLY_CALL_LINEAR_LAYERS


def _sharing_weights(model: Model) -> Model:
    shared = chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared}).eval()


def for_inference(model: Model, dtype: torch.dtype | None = None) -> Model:
    """The model in eval mode. Where `may_replace_layers`, that is a copy whose linear layers compute in `dtype`."""
    config = model.config.get_text_config()
    if config.model_type in REWRITE_THEIR_WEIGHTS:
        return copy.deepcopy(model).eval()
    if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
        copied = _sharing_weights(model)
        copied.set_attn_implementation("eager")  # Older versions of transformers let sdpa ignore the soft-cap.
        return copied
    if not may_replace_layers(model):
        return _sharing_weights(model) if any(module.training for module in model.modules()) else model
    copied = _sharing_weights(model)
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


def batches_by_length(lengths: Sequence[int], size: int, most_rows: int | None = None) -> Iterator[list[int]]:
    """Indices in batches of similar length, longest first. A batch's rows times its longest length is about `size`."""
    order = np.argsort(-np.asarray(lengths), kind="stable").tolist()
    start = 0
    while start < len(order):
        longest = max(lengths[order[start]], 1)
        rows = min(max(1, size // longest), most_rows or len(order))
        yield order[start : start + rows]
        start += rows
