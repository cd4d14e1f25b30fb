"""WMGPT2: GPT-2 whose attention remembers with noise. This file is copied into checkpoints.

Xu, Dillon and Futrell 2026, "Memory efficiency and resource-rational encoding in sentence processing".

Only attention differs from GPT-2's. With a the usual attention weights and n the distance from query to key:

    z = Σ a v + σ ε,   σ² = Σ a² / (τ(n) + floor),   ε ~ N(0, I)

memory.py has the precision τ(n), and `reference_attention` in noisy_attention.py has these equations as code.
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
from .fast_ops import Dropout, head_loss, linear, project_gelu
from .local_start import start_attention, start_embeddings
from .memory import MemoryDecay, abilities, forgetting_curve, raw_from_decay
from .modeling_common import (
    IGNORED,
    CogformersModel,
    Layout,
    at_least_fp32,
    embed,
    find_layout,
    next_token_targets,
    none_if_unpadded,
)
from .noisy_attention import attention_weights, draw_noise, noisy_attention, plain_attention

logger = logging.get_logger("transformers.cogformers")

# θ times the context of a converted GPT-2. At the longest distance τ = 10⁴·e⁻⁴ ≈ 180: too little noise to matter.
CONVERTED_FORGETTING = 4.0
# λ of a converted GPT-2. So long a memory has a cost in the thousands. This keeps λ · cost below the cross-entropy.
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
        return linear(x, self.weight, self.bias)


class WMGPT2Attention(nn.Module):
    def __init__(self, config: WMGPT2Config, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= layer_idx + 1
        self.c_attn = Projection(config.n_embd, 3 * config.n_embd, config)
        self.c_proj = Projection(config.n_embd, config.n_embd, config, residual=True)
        self.resid_dropout = Dropout(config.resid_pdrop)

    def forward(
        self, x: Tensor, decay: Tensor, layout: Layout | None, cache: Cache | None, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`decay` is this layer's θ, one for each head."""
        parts = self.c_attn(x).unflatten(-1, (3, self.config.n_head, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)  # each is [batch, heads, length, head size]
        if cache is not None:
            k, v = self._with_cached(k, v, cache)

        if abilities(self.config).is_sampled:
            tables = forgetting_curve(self.config).tables(decay, k.shape[2])
            z = noisy_attention(q, k, v, draw_noise(q), tables, self.scale, layout)
        else:
            z = plain_attention(q, k, v, self.scale, layout)

        output = self.resid_dropout(self.c_proj(z.transpose(1, 2).flatten(2)))
        weights = attention_weights(q, k, self.scale, layout)[0] if output_attentions else None
        return output, weights

    def _with_cached(self, k: Tensor, v: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
        keys = int(cache.get_seq_length(self.layer_idx)) + k.shape[2]
        k, v = cache.update(k, v, self.layer_idx)
        return k[:, :, :keys], v[:, :, :keys]  # A static cache returns its unused room too.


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
        x = self.c_fc(x)
        must_round_as_gpt2 = x.dtype == torch.float32 and not abilities(self.config).is_sampled
        if self.config.activation_function == "gelu_new" and not must_round_as_gpt2:
            return self.dropout(project_gelu(self.c_proj, x, is_plain=type(self.c_proj) is Projection))
        return self.dropout(self.c_proj(self.act(x)))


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
    returns_attentions = True  # whatever `attn_implementation` is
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
        return forgetting_curve(self.config).cost(self.decay_rates(), self.config.context)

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
            init.constant_(module.raw_decay, raw_from_decay(decay).item())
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
        self.memory = MemoryDecay(config.n_layer, config.n_head)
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
        batch, length, _ = x.shape
        if length == 0:
            raise ValueError("The input holds no tokens.")
        keys = length if cache is None else length + int(cache.get_seq_length())
        layout = find_layout(batch, keys, attention_mask, position_ids)
        if position_ids is None:
            positions = torch.arange(keys, device=x.device)[None] if layout is None else layout.positions
            position_ids = positions[:, -length:]
        self._check_length(keys, position_ids)
        layout = none_if_unpadded(layout)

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
        all_attentions = tuple(attentions) if output_attentions else None
        # By position, since the cache's field has another name from transformers 5.24.
        return self._finish(BaseModelOutputWithPast(x, cache, all_states, all_attentions), return_dict)

    def _check_length(self, keys: int, position_ids: Tensor) -> None:
        config = self.config
        if keys > config.n_positions and position_ids.max() >= config.n_positions:
            raise ValueError(
                f"A sequence of {int(position_ids.max()) + 1} tokens is past the model's context of "
                f"{config.n_positions}. Shorten it, or score long texts with cogformers' `surprisal`, which uses "
                "overlapping windows."
            )
        if keys > config.context and abilities(config).is_sampled and not torch.compiler.is_compiling():
            logger.warning_once(
                f"This WMGPT2 was trained on {config.context} tokens at a time. Nothing restrains its noise at "
                "longer distances, so its predictions there may be far worse."
            )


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
            output_loss_terms: also return `token_losses` and `precision_cost`. FSDP gathers θ only during `forward`.
        """
        body = self.transformer(
            input_ids,
            past_key_values,
            attention_mask,
            token_type_ids,
            position_ids,
            inputs_embeds,
            use_cache,
            return_dict=True,
            cache=cache,
            **kwargs,
        )
        hidden = body.last_hidden_state
        loss = token_losses = None
        if labels is None:
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = self.lm_head(hidden[:, kept])
        else:
            targets = kwargs.get("shift_labels")
            if targets is None:
                targets = next_token_targets(labels, attention_mask)
            logits, total, token_losses = self._cross_entropy(hidden, targets, skip_logits)
            count = (targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
            loss = total / torch.as_tensor(count).to(total.device).clamp(min=1).squeeze()

        cache = next((field for field in body.values() if isinstance(field, Cache)), None)
        terms = (token_losses, self.precision_cost()) if output_loss_terms else ()
        return self._finish(WMGPT2Output(loss, logits, cache, body.hidden_states, body.attentions, *terms), return_dict)

    def _cross_entropy(
        self, hidden: Tensor, targets: Tensor, skip_logits: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The logits unless they are skipped, the summed cross-entropy, and that of each position."""
        head = self.lm_head
        if skip_logits and type(head) is nn.Linear:  # An adapter on the head must run its own forward.
            device = head.weight.device
            total, token_losses = head_loss(hidden.to(device), head.weight, targets.to(device))
            return None, total, token_losses
        logits = head(hidden)
        rows = at_least_fp32(logits.flatten(0, 1))
        token_losses = F.cross_entropy(rows, targets.flatten().to(rows.device), reduction="none").view_as(targets)
        return logits, token_losses.sum(), token_losses
