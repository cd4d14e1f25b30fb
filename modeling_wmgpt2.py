"""WMGPT2: GPT-2 whose attention remembers with noise. This file travels with every checkpoint.

Xu, Dillon and Futrell 2026, "Memory efficiency and resource-rational encoding in sentence processing".
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from .configuration import WMGPT2Config
from .head_loss import IGNORED, head_loss, next_token_targets
from .lean_linear import is_lean, lean_linear
from .local_start import start_attention, start_embeddings
from .modeling_common import CogformersModel, Dropout, embed, masked_attention, token_positions
from .noisy_attention import Layout, Memory, attention_weights, noisy_attention, visibility

logger = logging.get_logger("transformers.cogformers")

# θ times the context of a converted GPT-2. Its oldest token then has a precision of 180, which it does not notice.
CONVERTED_FORGETTING = 4.0
# Its λ. So long a memory has a cost in the thousands, and this keeps the penalty below the cross-entropy.
CONVERTED_PENALTY = 1e-4


@dataclass
class WMGPT2Output(CausalLMOutputWithPast):
    """Beside the usual fields, and only on request: each position's cross-entropy, and the precision cost."""

    token_losses: Tensor | None = None
    precision_cost: Tensor | None = None


class Projection(Conv1D):
    """GPT-2's linear layer, whose weight is [inputs, outputs], with an optional bias."""

    def __init__(self, inputs: int, outputs: int, config: WMGPT2Config, residual: bool = False) -> None:
        super().__init__(outputs, inputs)
        self.std = config.initializer_range / (math.sqrt(2 * config.n_layer) if residual else 1)
        if not config.bias:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        return lean_linear(x, self.weight, self.bias) if is_lean(x) else F.linear(x, self.weight.T, self.bias)


class MemoryDecay(nn.Module):
    """θ = softplus(raw) for every layer and head. It is frozen until `learn_decay`."""

    def __init__(self, config: WMGPT2Config) -> None:
        super().__init__()
        self.raw_decay = nn.Parameter(torch.empty(config.n_layer, config.n_head), requires_grad=False)

    def forward(self) -> Tensor:
        return F.softplus(self.raw_decay.to(torch.promote_types(self.raw_decay.dtype, torch.float32)))

    @torch.no_grad()
    def set(self, decay: Tensor) -> None:
        self.raw_decay.copy_(_inverse_softplus(decay))


def _inverse_softplus(decay: Tensor) -> Tensor:
    return decay + torch.log(-torch.expm1(-decay))


class WMGPT2Attention(nn.Module):
    def __init__(self, config: WMGPT2Config, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= layer_idx + 1
        self.c_attn = Projection(config.n_embd, 3 * config.n_embd, config)
        self.c_proj = Projection(config.n_embd, config.n_embd, config, residual=True)
        self.resid_dropout = Dropout(config.resid_pdrop)

    def forward(
        self, x: Tensor, decay: Tensor, layout: Layout | None, cache: Cache | None, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        config, length = self.config, x.shape[1]
        # Each is [batch, heads, length, head size].
        q, k, v = (part.transpose(1, 2) for part in self.c_attn(x).unflatten(-1, (3, config.n_head, -1)).unbind(2))
        if cache is not None:
            keys = int(cache.get_seq_length(self.layer_idx)) + length  # a static cache returns its unused room too
            k, v = (part[:, :, :keys] for part in cache.update(k, v, self.layer_idx))

        if config.memory_noise:
            # The global generator, because gradient checkpointing replays it. A CPU draws fp32 fastest.
            dtype = torch.float32 if q.device.type == "cpu" else q.dtype
            noise = torch.randn(q.transpose(1, 2).shape, dtype=dtype, device=q.device).transpose(1, 2)
            memory = Memory(decay, config.base_precision, config.precision_floor)
            z = noisy_attention(q, k, v, noise, memory, self.scale, layout)
        elif layout is None and length in (1, k.shape[2]):
            z = F.scaled_dot_product_attention(q, k, v, is_causal=length > 1, scale=self.scale)
        else:
            visible, _ = visibility(k.shape[2] - length, k.shape[2], layout, q.device)
            z = masked_attention(q, k, v, visible, scale=self.scale)

        weights = attention_weights(q, k, self.scale, layout)[0] if output_attentions else None
        return self.resid_dropout(self.c_proj(z.transpose(1, 2).flatten(2))), weights


class WMGPT2MLP(nn.Module):
    def __init__(self, config: WMGPT2Config) -> None:
        super().__init__()
        self.config = config
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = Projection(config.n_embd, inner, config)
        self.act = ACT2FN[config.activation_function]
        self.c_proj = Projection(inner, config.n_embd, config, residual=True)
        self.dropout = Dropout(config.resid_pdrop)

    def forward(self, x: Tensor) -> Tensor:
        x, config = self.c_fc(x), self.config
        # One kernel instead of eight, except where GPT-2 is to be matched to the last digit: in fp32 without noise.
        fused = config.activation_function == "gelu_new" and (config.memory_noise or x.dtype != torch.float32)
        if fused and is_lean(x) and type(self.c_proj) is Projection:  # an adapter must run its own forward
            return self.dropout(lean_linear(x, self.c_proj.weight, self.c_proj.bias, gelu=True))
        return self.dropout(self.c_proj(F.gelu(x, approximate="tanh") if fused else self.act(x)))


class WMGPT2Block(GradientCheckpointingLayer):
    def __init__(self, config: WMGPT2Config, layer_idx: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon, bias=config.bias)
        self.attn = WMGPT2Attention(config, layer_idx)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon, bias=config.bias)
        self.mlp = WMGPT2MLP(config)

    def forward(
        self, x: Tensor, decay: Tensor, layout: Layout | None, cache: Cache | None, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        remembered, weights = self.attn(self.ln_1(x), decay, layout, cache, output_attentions)
        x = x + remembered
        return x + self.mlp(self.ln_2(x)), weights


class WMGPT2PreTrainedModel(CogformersModel):
    config_class = WMGPT2Config
    base_model_prefix = "transformer"
    was_loaded = False  # `name_or_path` cannot tell, since a new model takes it from a loaded config
    _no_split_modules = ["WMGPT2Block"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _keep_in_fp32_modules_strict = ["raw_decay"]
    _keys_to_ignore_on_load_unexpected = [r"\.attn\.bias$", r"\.attn\.masked_bias$"]  # GPT-2's stored causal masks

    def decay_rates(self) -> Tensor:
        """θ, as [layers, heads]."""
        return self.base_model.memory()

    def precision_cost(self) -> Tensor:
        """The mean precision τ over layers, heads and all pairs of different positions in the training context."""
        decay, length = self.decay_rates(), self.config.context
        distance = torch.arange(1, length, device=decay.device, dtype=decay.dtype)
        share_of_pairs = (length - distance) / (length * (length - 1) / 2)
        return self.config.base_precision * (share_of_pairs * torch.exp(-decay[..., None] * distance)).sum(-1).mean()

    def learn_decay(self, learn: bool = True) -> None:
        """Let θ train. Add λ · `precision_cost()` to the loss as well, or θ only drifts toward perfect memory."""
        self.base_model.memory.requires_grad_(learn)

    def _after_loading(self) -> None:
        self.was_loaded = True
        self.learn_decay(False)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, MemoryDecay):
            decay = torch.tensor(self.config.initial_decay, dtype=torch.float64, device="cpu")
            init.constant_(module.raw_decay, _inverse_softplus(decay).item())
        elif isinstance(module, Projection):
            init.normal_(module.weight, std=module.std)
            if module.bias is not None:
                init.zeros_(module.bias)
        else:
            super()._init_weights(module)


class WMGPT2Model(WMGPT2PreTrainedModel):
    """The backbone. Its noise is part of the model, so it stays on in eval mode."""

    _auto_class = "AutoModel"
    _input_embed_layer = "wte"

    def __init__(self, config: WMGPT2Config) -> None:
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.drop = Dropout(config.embd_pdrop)
        self.memory = MemoryDecay(config)
        self.h = nn.ModuleList(WMGPT2Block(config, index) for index in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon, bias=config.bias)
        self.gradient_checkpointing = False
        self.post_init()
        # `from_pretrained` builds on the meta device, and DeepSpeed's ZeRO-3 with empty weights.
        if config.recipe == "ours" and not self.wte.weight.is_meta and self.wte.weight.numel():
            self._start_local()

    def _start_local(self) -> None:
        heads = self.config.n_head
        start_embeddings(self.wte.weight, self.wpe.weight, heads, self.config.initializer_range)
        for module in self.modules():
            if isinstance(module, WMGPT2Attention):
                start_attention(module.c_attn.weight, module.c_proj.weight, heads, module.scale)

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        cache: Cache | None = None,  # what transformers calls past_key_values from 5.24
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        output_attentions = self._output_flag("output_attentions", output_attentions)
        output_hidden_states = self._output_flag("output_hidden_states", output_hidden_states)
        cache = past_key_values if cache is None else cache
        if self.gradient_checkpointing and self.training:
            cache = None
        elif cache is None and self._output_flag("use_cache", use_cache):
            cache = DynamicCache(config=self.config)

        x = embed(self.wte, input_ids, inputs_embeds)
        cached = 0 if cache is None else int(cache.get_seq_length())
        layout, position_ids = self._lay_out(x, cached, attention_mask, position_ids)
        x = x + self.wpe(position_ids).to(x.device)
        if token_type_ids is not None:
            x = x + self.wte(token_type_ids)
        x = self.drop(x)

        states, attentions = [], []
        for block, decay in zip(self.h, self.memory(), strict=True):
            if output_hidden_states:
                states.append(x)
            x, weights = block(x, decay, layout, cache, output_attentions)
            attentions.append(weights)
        x = self.ln_f(x)
        all_states = (*states, x) if output_hidden_states else None
        output = BaseModelOutputWithPast(x, cache, all_states, tuple(attentions) if output_attentions else None)
        return self._finish(output, return_dict)

    def _lay_out(
        self, x: Tensor, cached: int, mask: Tensor | None, position_ids: Tensor | None
    ) -> tuple[Layout | None, Tensor]:
        """The layout of padded or packed rows (None for plain ones), and the positions to embed."""
        batch, keys = len(x), cached + x.shape[1]
        if keys == cached:
            raise ValueError("The input holds no tokens.")
        if mask is not None and mask.shape != (batch, keys):
            raise ValueError(f"attention_mask must be {[batch, keys]}, cached tokens included, not {[*mask.shape]}.")
        layout, positions = None, torch.arange(keys, device=x.device)[None]
        if mask is not None:
            layout = Layout(mask.bool().long(), token_positions(mask.bool()))
            positions = layout.positions
        elif position_ids is not None and not cached:  # a position that starts again marks a new packed text
            starts = position_ids.diff(prepend=position_ids[:, :1] - 1) != 1
            layout = Layout(starts.cumsum(-1).expand(batch, -1), positions.expand(batch, -1))
        position_ids = positions[:, cached:] if position_ids is None else position_ids

        if keys > self.config.n_positions and (needed := int(position_ids.max()) + 1) > self.config.n_positions:
            raise ValueError(
                f"A sequence of {needed} tokens is past the model's context of {self.config.n_positions}. "
                "Shorten it, or score long texts with `cogformers surprisal`, which uses overlapping windows."
            )
        if keys > self.config.context and self.config.memory_noise and not torch.compiler.is_compiling():
            logger.warning_once(
                f"This WMGPT2 was trained on {self.config.context} tokens at a time. Nothing restrains its noise at "
                "longer distances, so its predictions there may be far worse."
            )
        can_look = x.device.type == "cpu" and not torch.compiler.is_compiling()  # a GPU would stall for the answer
        if layout is not None and can_look and bool((layout.groups == layout.groups[:, :1]).all()):
            layout = None
        return layout, position_ids


class WMGPT2ForCausalLM(WMGPT2PreTrainedModel, GenerationMixin):
    """WMGPT2 with its language-model head. `loss` is the cross-entropy alone: `WMTrainer` adds the penalty."""

    _auto_class = "AutoModelForCausalLM"
    _tied_weights_keys = {"lm_head.weight": "transformer.wte.weight"}
    accepts_loss_kwargs = True

    def __init__(self, config: WMGPT2Config) -> None:
        super().__init__(config)
        self.transformer = WMGPT2Model(config)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_gpt2(cls, name: str, **config: Any) -> "WMGPT2ForCausalLM":
        """Convert a GPT-2 checkpoint. Keywords are config fields, or options of `from_pretrained`.

        The paper's starting θ would wreck it, since its heads park attention on the distant first token. So θ starts
        where the noise is negligible over the whole context, and the penalty raises it.
        """
        loading = cls._take_loading_options(config)
        source, _ = PreTrainedConfig.get_config_dict(name, **loading)
        if source.get("model_type") != "gpt2":
            raise ValueError(f"{name} is not a GPT-2 checkpoint: its model_type is {source.get('model_type')!r}.")
        fields = {
            "resid_pdrop": 0.1,
            "embd_pdrop": 0.1,
            **source,
            "attn_pdrop": 0.0,
            "recipe": "paper",  # GPT-2's own start and optimiser
            "precision_penalty": CONVERTED_PENALTY,
        }
        fields = {key: value for key, value in fields.items() if key in WMGPT2Config.__annotations__} | config
        fields.setdefault("initial_decay", CONVERTED_FORGETTING / fields.get("n_positions", WMGPT2Config.n_positions))
        return cls._from_foreign(name, WMGPT2Config(**fields), new=("raw_decay",), **loading)

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
        """Keep the mask two-dimensional under a static cache too: distances are counted from it."""
        return attention_mask

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        skip_logits: bool = False,
        output_loss_terms: bool = False,
        return_dict: bool | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> WMGPT2Output:
        """As GPT-2's forward.

        Args:
            skip_logits: with `labels`, take the loss in chunks and return no logits, which is faster and smaller.
            output_loss_terms: also return `token_losses` and `precision_cost`. Under FSDP, θ is whole only in here.
        """
        inputs = input_ids, past_key_values, attention_mask, token_type_ids, position_ids, inputs_embeds
        body = self.transformer(*inputs, use_cache, return_dict=True, cache=cache, **kwargs)
        hidden, head = body.last_hidden_state, self.lm_head
        loss = logits = losses = None
        if labels is None:
            logits = head(
                hidden[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
            )
        else:
            targets = kwargs.get("shift_labels")
            targets = (next_token_targets(labels, attention_mask) if targets is None else targets).to(hidden.device)
            if skip_logits and type(head) is nn.Linear:  # an adapter on the head must run its own forward
                total, losses = head_loss(hidden.to(head.weight.device), head.weight, targets.to(head.weight.device))
            else:
                logits = head(hidden)
                exact = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
                losses = F.cross_entropy(exact, targets.flatten().to(exact.device), reduction="none").view_as(targets)
                total = losses.sum()
            count = (targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
            loss = total / torch.as_tensor(count).to(total.device).clamp(min=1).squeeze()

        cache = next((field for field in body.values() if isinstance(field, Cache)), None)
        terms = (losses, self.precision_cost()) if output_loss_terms else ()
        return self._finish(WMGPT2Output(loss, logits, cache, body.hidden_states, body.attentions, *terms), return_dict)
