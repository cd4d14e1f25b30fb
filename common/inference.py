"""Fast inference: a copy of a model with faster layers, where that is known to be safe, and well-filled batches."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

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
LEAST_SAVING = 0.05  # the share of a batch that must repeat, to pay for gathering the rest


class Prefixes(NamedTuple):
    """In a causal model without noise, the same prefix has the same states. Places count through a batch."""

    distinct: Tensor  # a place for each different prefix
    of_place: Tensor  # each place's prefix, as an index into `distinct`


class FrozenLinear(nn.Module):
    """A linear layer whose weight is cast, and laid out for the processor, once.

    On a CPU it runs through oneDNN, which on AMD processors is twice as fast in fp32 as PyTorch's default.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.prefixes: Prefixes | None = None
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)
        on_x86 = weight.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        is_fp32_or_cast = dtype == torch.float32 or dtype != weight.dtype
        self.packed = on_x86 and torch.backends.mkldnn.is_available() and is_fp32_or_cast
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 1024)

    def forward(self, x: Tensor) -> Tensor:
        places = x.shape[:-1]
        if self.prefixes is None or places.numel() != len(self.prefixes.of_place):  # A head may get fewer places.
            return self._product(x)
        distinct = x.flatten(0, -2).index_select(0, self.prefixes.distinct.to(x.device))
        return self._product(distinct).index_select(0, self.prefixes.of_place.to(x.device)).unflatten(0, places)

    def _product(self, x: Tensor) -> Tensor:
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


@contextmanager
def sharing_prefixes(model: Model, rows: list[list[int]]) -> Iterator[None]:
    """For a batch of these rows, padded on the right: frozen layers do each prefix once, and skip the padding."""
    layers = [module for module in model.modules() if isinstance(module, FrozenLinear)]
    of_place = np.zeros((len(rows), max(map(len, rows))), int)
    prefixes: dict[tuple[int, int], int] = {}  # by the prefix before it and its last token
    for number, row in enumerate(rows):
        prefix = -1
        for position, token in enumerate(row):
            prefix = of_place[number, position] = prefixes.setdefault((prefix, token), len(prefixes))
    _, distinct = np.unique(of_place, return_index=True)
    is_worth_it = len(distinct) < (1 - LEAST_SAVING) * of_place.size
    shared = Prefixes(torch.from_numpy(distinct), torch.from_numpy(of_place.ravel())) if is_worth_it else None
    for layer in layers:
        layer.prefixes = shared
    try:
        yield
    finally:
        for layer in layers:
            layer.prefixes = None


def batches_by_prefix(rows: list[list[int]], size: int, most_rows: int | None = None) -> Iterator[list[int]]:
    """Indices in batches of at most `size` places. Rows go by length, within a factor of two, then by ids."""
    order = sorted(range(len(rows)), key=lambda index: (-len(rows[index]).bit_length(), rows[index]))
    batch: list[int] = []
    longest = 0
    for index in order:
        longest = max(longest, len(rows[index]))
        if batch and (len(batch) == most_rows or (len(batch) + 1) * longest > size):
            yield batch
            batch = []
            longest = len(rows[index])
        batch.append(index)
    if batch:
        yield batch


def batches_by_length(lengths: Sequence[int], size: int, most_rows: int | None = None) -> Iterator[list[int]]:
    """Indices in batches of similar length, longest first. A batch's rows times its longest length is about `size`."""
    order = np.argsort(-np.asarray(lengths), kind="stable").tolist()
    start = 0
    while start < len(order):
        longest = max(lengths[order[start]], 1)
        rows = min(max(1, size // longest), most_rows or len(order))
        yield order[start : start + rows]
        start += rows
