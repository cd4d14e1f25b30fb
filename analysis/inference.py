"""A faster twin of any model, for inference. The model itself is left as it is."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ..hardware import keep_freed_memory


class FrozenLinear(nn.Module):
    """A linear layer whose weight is cast, and laid out for the processor, once.

    On a CPU it runs through oneDNN, which on AMD processors is twice as fast in fp32 as PyTorch's default.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
        on_x86 = weight.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        self.packed = (
            on_x86 and torch.backends.mkldnn.is_available() and (dtype != weight.dtype or dtype == torch.float32)
        )
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 1024)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)


def inference_twin(model: Any, dtype: torch.dtype | None = None) -> Any:
    """A copy in eval mode whose linear layers compute in `dtype`. It shares all other weights with the model."""
    if model.device.type == "cpu":
        keep_freed_memory()
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}).eval()
    if hasattr(twin, "peft_config") or getattr(twin, "hf_device_map", None):  # these wrap the layers themselves
        return twin
    head = twin.get_output_embeddings()
    for parent in list(twin.modules()):
        for name, module in parent.named_children():
            if isinstance(module, NewGELUActivation):
                setattr(parent, name, nn.GELU("tanh"))
            elif type(module) is nn.Linear or isinstance(module, Conv1D):
                weight = module.weight.T if isinstance(module, Conv1D) else module.weight
                if module is head and dtype not in (None, weight.dtype):
                    weight = weight - weight.mean(0)  # the same softmax, from logits that round less
                setattr(parent, name, FrozenLinear(weight, module.bias, dtype or weight.dtype))
    return twin
