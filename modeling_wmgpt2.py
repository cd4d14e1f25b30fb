"""WMGPT2: GPT-2 whose attention remembers with noise. This file is copied into checkpoints.

Xu, Dillon and Futrell 2026, "Memory efficiency and resource-rational encoding in sentence processing".

Only attention differs from GPT-2's. With a the usual attention weights and n the distance from query to key:

    z = Σ a v + σ ε,   σ² = Σ a² / (τ(n) + floor),   ε ~ N(0, I)

memory.py has the precision τ(n) and the rival memories, and
`reference_attention` in noisy_attention.py has these equations as code.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.pytorch_utils import Conv1D

from .configuration import CONVERTED_FORGETTING, CONVERTED_PENALTY, WMGPT2Config
from .fast_ops import Dropout, faster_linear_layers, head_loss, linear, project_gelu
from .memory import MemoryModel, MemoryParameters, ValueProbe, abilities, memory_kind
from .modeling_common import LanguageModelOutput, cache_of, cross_entropy, embed, mean_loss, targets_of
from .noisy_attention import Remembering


class Projection(Conv1D):
    """GPT-2's linear layer, whose weight is [inputs, outputs], with an optional bias."""

    def __init__(self, inputs: int, outputs: int, config: WMGPT2Config, residual: bool = False) -> None:
        super().__init__(outputs, inputs)
        self.config = config
        self.std = config.initializer_range / (math.sqrt(2 * config.n_layer) if residual else 1)
        if not config.bias:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, may_round_otherwise=memory_kind(self.config) != "none")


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

    def forward(self, x: Tensor, remembering: Remembering, cache: Cache | None) -> Tensor:
        parts = self.c_attn(x).unflatten(-1, (3, self.config.n_head, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)  # each is [batch, heads, length, head size]
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        z = remembering(self.layer_idx, q, k, v, self.scale)
        return self.resid_dropout(self.c_proj(z.transpose(1, 2).flatten(2)))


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

    def forward(self, x: Tensor, remembering: Remembering, cache: Cache | None) -> Tensor:
        x = x + self.attn(self.ln_1(x), remembering, cache)
        return x + self.mlp(self.ln_2(x))


class WMGPT2PreTrainedModel(MemoryModel):
    config_class = WMGPT2Config
    base_model_prefix = "transformer"
    _no_split_modules = ["WMGPT2Block"]
    _keys_to_ignore_on_load_unexpected = [r"\.attn\.bias$", r"\.attn\.masked_bias$"]  # GPT-2's stored causal masks

    def memory_owner(self) -> nn.Module:
        return self.base_model

    def probe_values(self, input_ids: Tensor, probe: ValueProbe, **inputs: Any) -> None:
        self.base_model(input_ids, use_cache=False, probe=probe, **inputs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Projection):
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
        self.memory = MemoryParameters(config, config.n_layer, config.n_head, config.value_size)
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
        probe: ValueProbe | None = None,
        samples: int | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """As GPT-2's forward.

        Args:
            samples: for one text, give that many rows. Rows 0 and 1 have opposite noise, as have 2 and 3, and so on.
                What comes before the first noise is computed once.
        """
        output_attentions = self._output_flag("output_attentions", output_attentions)
        output_hidden_states = self._output_flag("output_hidden_states", output_hidden_states)
        cache = past_key_values if cache is None else cache
        if self.gradient_checkpointing and self.training:
            cache = None
        elif cache is None and self._output_flag("use_cache", use_cache):
            cache = DynamicCache(config=self.config)

        x = embed(self.wte, input_ids, inputs_embeds)
        self._check_samples(samples, x, cache)
        keys, layout, position_ids = self._lay_out(x, cache, attention_mask, position_ids)
        x = x + self.wpe(position_ids).to(x.device)
        if token_type_ids is not None:
            x = x + self.wte(token_type_ids)
        x = self.drop(x)

        remembering = Remembering(self.config, self.memory, keys, layout, output_attentions, probe, samples)
        states = []
        for block in self.h:
            if output_hidden_states:
                states.append(x)
            x = block(x, remembering, cache)
        x = self.ln_f(x)
        all_states = (*states, x) if output_hidden_states else None
        # By position, since the cache's field has another name from transformers 5.24.
        return self._finish(BaseModelOutputWithPast(x, cache, all_states, remembering.weights()), return_dict)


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
        fields = {key: value for key, value in fields.items() if key in WMGPT2Config.own_fields()} | config
        fields.setdefault("initial_decay", CONVERTED_FORGETTING / fields.get("n_positions", WMGPT2Config.n_positions))
        return cls._from_foreign(name, WMGPT2Config(**fields), new=("memory.",), **loading)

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
    ) -> LanguageModelOutput:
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
        if self.config.logit_temperature != 1:
            hidden = hidden / self.config.logit_temperature
        head = self.lm_head
        targets = targets_of(labels, attention_mask, kwargs.get("shift_labels"))
        logits = loss = token_losses = None
        if targets is None:
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            with faster_linear_layers(head, memory_kind(self.config) != "none"):  # Without a limit it rounds as GPT-2.
                logits = head(hidden[:, kept])
        else:
            if skip_logits and type(head) is nn.Linear:  # An adapter on the head must run its own forward.
                total, token_losses = head_loss(
                    hidden.to(head.weight.device), head.weight, targets.to(head.weight.device)
                )
            else:
                logits = head(hidden)
                total, token_losses = cross_entropy(logits, targets)
            loss = mean_loss(total, targets, num_items_in_batch)

        terms = (token_losses, self.precision_cost()) if output_loss_terms else ()
        output = LanguageModelOutput(loss, logits, cache_of(body), body.hidden_states, body.attentions, *terms)
        return self._finish(output, return_dict)


# How a new WMGPT2 starts under our recipe. The paper has none of this, and it changes no equation.
#
# GPT-2's random start attends uniformly. That averages the noise away, so a short run never learns to attend anywhere.
# This start has every head attend near the previous token, which it remembers well.

# Values start this much larger and their output projection this much smaller. Without noise that is the same function.
VALUE_GAIN = 8.0

POSITION_FEATURES = 32  # the most features that hold sinusoids
FREQUENCIES = (1.5, 0.015)  # radians a token, of the fastest and the slowest sinusoid
AMPLITUDE = 5.0  # of the sinusoids, in standard deviations of the random weights
TOKEN_GAIN = 2.5  # of the token embeddings
TOKEN_SHARE = 0.3  # what they keep in the sinusoids' features
SHARPNESS = 1.0  # a head's score for the previous token, if its sinusoids had an amplitude of 1


def _frequencies(width: int, heads: int) -> Tensor:
    pairs = min(POSITION_FEATURES, width // heads, width // 2) // 2
    fastest, slowest = FREQUENCIES
    steps = torch.linspace(0, 1, pairs, dtype=torch.float32)  # whatever the model's dtype
    return fastest * (slowest / fastest) ** steps


@torch.no_grad()
def start_embeddings(tokens: Tensor, positions: Tensor, heads: int, deviation: float) -> None:
    """Put sinusoids in the first features of the position table, and make room for them in the token table."""
    length, width = positions.shape
    angles = torch.arange(length)[:, None] * _frequencies(width, heads)
    sinusoids = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    features = sinusoids.shape[1]
    positions[:, :features] = AMPLITUDE * deviation * sinusoids
    tokens *= TOKEN_GAIN
    tokens[:, :features] *= TOKEN_SHARE


@torch.no_grad()
def start_attention(inputs: Tensor, output: Tensor, heads: int, scale: float) -> None:
    """Have each key read its own position's sinusoids, and each query those of the position before it.

    Args:
        inputs: the weight of the queries, keys and values, [width, 3 · width].
        output: the weight of the output projection.
        scale: what attention multiplies its scores by.
    """
    width = len(inputs)
    queries, keys, values = inputs.unflatten(1, (3, heads, -1)).unbind(1)  # each is [width, heads, head size]
    values *= VALUE_GAIN
    output /= VALUE_GAIN

    frequencies = _frequencies(width, heads)
    for pair, frequency in enumerate(frequencies):
        cos, sin = frequency.cos(), frequency.sin()
        one_step_back = torch.stack([cos, sin, -sin, cos]).view(2, 2)
        strength = (SHARPNESS / (len(frequencies) * scale)) ** 0.5
        features = slice(2 * pair, 2 * pair + 2)
        queries[features, :, features] += strength * one_step_back[:, None].to(inputs)
        keys[features, :, features] += strength * torch.eye(2)[:, None].to(inputs)
