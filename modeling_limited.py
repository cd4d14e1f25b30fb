"""A limited memory for any family that uses transformers' attention interface. This file is copied into checkpoints.

The family's own code runs unchanged, except that its attention function is ours. memory.py has the equations.
"""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, Cache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from .configuration import LimitedMemoryConfig
from .fast_ops import faster_linear_layers, head_loss
from .memory import MemoryModel, MemoryParameters, ValueProbe, memory_kind
from .modeling_common import LanguageModelOutput, cache_of, cross_entropy, mean_loss, sharing_weights, targets_of
from .noisy_attention import Remembering

ATTENTION = "cogformers"
# What some families ask of an attention function, and ours does not do.
UNSUPPORTED = {"softcap": "a soft-cap", "s_aux": "attention sinks", "position_bias": "a position bias"}
PROBE_TOKENS = 24
PROBE_PADDING = 3


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    """The name is global, and an installed copy and a Hub copy may both register it. So this holds no logic."""
    if "limited_attention" not in options:
        reason = "it does not pass keywords on to its attention, or a part of it was called by itself"
        raise _refusal(module.config.model_type, reason)
    return options.pop("limited_attention")(module, q, k, v, mask, **options), None


AttentionInterface.register(ATTENTION, _attention)


class _FamilyAttention:
    """Passes a family's calls, during one forward pass, on to the memory."""

    def __init__(self, remembering: Remembering, family: str) -> None:
        self.remembering = remembering
        self.family = family
        self.layers_seen: list[int] = []
        self.saw_sliding_window = False

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        for name, description in UNSUPPORTED.items():
            if options.get(name) is not None:
                raise _refusal(self.family, f"it has {description}")
        if mask is not None:
            raise _refusal(self.family, "it makes a mask of its own")
        self.layers_seen.append(module.layer_idx)
        reach = options.get("sliding_window") or None
        self.saw_sliding_window |= reach is not None

        # With grouped queries, several heads share a key and a value. Each still has a memory of its own.
        sharing = q.shape[1] // k.shape[1]
        if sharing > 1:
            k = k.repeat_interleave(sharing, 1)
            v = v.repeat_interleave(sharing, 1)
        scale = options.get("scaling") or q.shape[-1] ** -0.5
        return self.remembering(module.layer_idx, q, k, v, scale, reach).transpose(1, 2).contiguous()


def _refusal(family: str, reason: str) -> ValueError:
    return ValueError(f"The attention of {family} cannot be given a memory limit, since {reason}.")


class _Pass(NamedTuple):
    output: Any  # of the family's own model
    attention: _FamilyAttention


class LimitedMemoryPreTrainedModel(MemoryModel):
    config_class = LimitedMemoryConfig
    base_model_prefix = ""

    def __init__(self, config: LimitedMemoryConfig) -> None:
        super().__init__(config)
        family = config.text_config
        self.language_model = AutoModelForCausalLM.from_config(family, attn_implementation=ATTENTION)
        self.memory = MemoryParameters(config, family.num_hidden_layers, family.num_attention_heads, config.value_size)
        self.post_init()

    def memory_owner(self) -> nn.Module:
        return self

    def set_attn_implementation(self, *args: Any, **kwargs: Any) -> None:
        """Change nothing, as in WMGPT2: only our attention has the memory, and it can return its weights."""

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.language_model.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.get_output_embeddings()

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.language_model.set_output_embeddings(value)

    def probe_values(self, input_ids: Tensor, probe: ValueProbe, **inputs: Any) -> None:
        self._run(self.language_model.base_model, input_ids, use_cache=False, probe=probe, **inputs)

    def _run(
        self,
        part: nn.Module,
        input_ids: Tensor | None,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        probe: ValueProbe | None = None,
        samples: int | None = None,
        **kwargs: Any,
    ) -> _Pass:
        """Run the family's model, or its backbone. Padding is in the layout, so the family gets no mask."""
        tokens = input_ids if inputs_embeds is None else inputs_embeds
        if tokens is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Pass either input_ids or inputs_embeds.")
        self._check_samples(samples, tokens, cache)
        keys, layout, position_ids = self._lay_out(tokens, cache, attention_mask, position_ids)
        if samples is not None:  # A family's own code expects the same batch throughout.
            tokens = tokens.expand(samples, *tokens.shape[1:])
        keeps_weights = self._output_flag("output_attentions", output_attentions)
        family = self.config.text_config
        remembering = Remembering(self.config, self.memory, keys, layout, keeps_weights, probe, samples)
        attention = _FamilyAttention(remembering, family.model_type)
        cache_name = "cache" if "cache" in inspect.signature(part.forward).parameters else "past_key_values"
        output = part(
            position_ids=position_ids.expand(len(tokens), -1),
            return_dict=True,
            limited_attention=attention,
            **{"input_ids" if inputs_embeds is None else "inputs_embeds": tokens, cache_name: cache},
            **{name: value for name, value in kwargs.items() if value is not None},
        )
        may_drop_layers = self.training and getattr(family, "layerdrop", 0)
        if attention.layers_seen != list(range(family.num_hidden_layers)) and not may_drop_layers:
            raise _refusal(family.model_type, "not each of its layers calls our attention function once")
        return _Pass(output, attention)


class LimitedMemoryModel(LimitedMemoryPreTrainedModel):
    """Gives the last hidden states. It holds the family's head too, so that both classes have the same weights."""

    _auto_class = "AutoModel"

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        return_dict: bool | None = None,
        cache: Cache | None = None,  # what transformers calls past_key_values from 5.24
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        cache = past_key_values if cache is None else cache
        body, attention = self._run(
            self.language_model.base_model, input_ids, cache, attention_mask, position_ids, **kwargs
        )
        output = BaseModelOutputWithPast(
            body.last_hidden_state, cache_of(body), body.hidden_states, attention.remembering.weights()
        )
        return self._finish(output, return_dict)


class LimitedMemoryForCausalLM(LimitedMemoryPreTrainedModel, GenerationMixin):
    """Any causal model with a limited memory. `loss` is the cross-entropy alone: `WMTrainer` adds the penalty."""

    _auto_class = "AutoModelForCausalLM"
    accepts_loss_kwargs = True

    @classmethod
    def from_model(cls, model: PreTrainedModel, **fields: Any) -> "LimitedMemoryForCausalLM":
        """Wrap a loaded causal model, whose weights the two then share. Keywords are fields of the config.

        A model whose attention this cannot reproduce is refused.
        """
        family = model.config.model_type
        if not type(model).__module__.startswith("transformers.models.") or model.config.sub_configs:
            raise _refusal(type(model).__name__, "it is no plain text model of transformers")
        if not getattr(model.config, "num_attention_heads", None) or not model._can_set_attn_implementation():
            raise _refusal(family, "it has no attention, or does not use transformers' attention interface")
        tokens = {name: getattr(model.config, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        config = LimitedMemoryConfig(text_config=copy.deepcopy(model.config), memory_noise=False, **tokens)
        config.text_config.name_or_path = ""
        with torch.device("meta"):
            wrapper = cls(config)
        wrapper.language_model = sharing_weights(model, config.text_config)
        wrapper.generation_config = copy.deepcopy(model.generation_config)
        wrapper.name_or_path = model.name_or_path
        wrapper.reset_memory()
        wrapper._compare_with(sharing_weights(model).eval())
        wrapper._after_loading()
        return wrapper.train(model.training).with_memory(**{"memory_noise": None} | fields)

    @torch.no_grad()
    def _compare_with(self, stock: PreTrainedModel) -> None:
        """With no limit, the logits must be the stock model's. The same pass shows what the config must record."""
        family = self.config.text_config
        length = min(PROBE_TOKENS, self.config.max_positions)
        ids = (torch.arange(length, device=stock.device)[None] * 7 + 3) % family.vocab_size
        probe = ValueProbe(counted=torch.ones_like(ids, dtype=torch.bool), lifts_limit=True)
        self.eval()
        body, attention = self._run(self.language_model.base_model, ids, use_cache=False, probe=probe)
        logits = self._run(self.language_model, ids, use_cache=False).output.logits.float()
        tolerance = logits.abs().max() * (1e-4 if stock.dtype.itemsize >= 4 else 0.05)

        kinds_of_layer = set(getattr(family, "layer_types", None) or ["sliding_attention"])
        slides = getattr(family, "sliding_window", None) and "sliding_attention" in kinds_of_layer
        if kinds_of_layer - {"full_attention", "sliding_attention"} or (slides and not attention.saw_sliding_window):
            raise _refusal(family.model_type, "it has a sliding window or a kind of layer that we cannot reproduce")
        if not (logits - stock(input_ids=ids, use_cache=False).logits).abs().max() <= tolerance:
            raise _refusal(family.model_type, "our attention does not give its logits")
        padding = torch.zeros_like(ids[:, :PROBE_PADDING])
        padded = torch.cat([padding, ids[:, :-PROBE_PADDING]], 1)
        mask = (torch.arange(length, device=ids.device) >= PROBE_PADDING)[None]
        shifted = self._run(self.language_model, padded, attention_mask=mask, use_cache=False).output.logits
        if not (shifted[:, PROBE_PADDING:] - logits[:, :-PROBE_PADDING]).abs().max() <= tolerance:
            raise _refusal(family.model_type, "padding changes its logits")

        head = self.get_output_embeddings()
        is_bare = type(head) is nn.Linear and head.bias is None and head.in_features == body.last_hidden_state.shape[-1]
        self.config.has_plain_head = is_bare and torch.equal(head(body.last_hidden_state).float(), logits)
        self.config.value_size = probe.statistics().mean.shape[-1]

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        attention_mask: Tensor | None = None,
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
        """As the family's forward, with the two further keywords of `WMGPT2ForCausalLM`."""
        cache = past_key_values if cache is None else cache
        targets = targets_of(labels, attention_mask, kwargs.pop("shift_labels", None))
        inputs = input_ids, cache, attention_mask, position_ids, inputs_embeds
        head = self.get_output_embeddings()
        temperature = self.config.logit_temperature
        logits = loss = token_losses = None

        if targets is not None and skip_logits and self.config.has_plain_head and type(head) is nn.Linear:
            body, attention = self._run(self.language_model.base_model, *inputs, use_cache=use_cache, **kwargs)
            hidden = body.last_hidden_state.to(head.weight.device) / temperature
            total, token_losses = head_loss(hidden, head.weight, targets.to(hidden.device))
        else:
            kept = logits_to_keep if targets is None else 0
            with faster_linear_layers(head, memory_kind(self.config) != "none"):  # Without a limit it rounds as ever.
                body, attention = self._run(
                    self.language_model, *inputs, use_cache=use_cache, logits_to_keep=kept, **kwargs
                )
            logits = body.logits if temperature == 1 else body.logits / temperature
            if targets is not None:
                total, token_losses = cross_entropy(logits, targets)
        if targets is not None:
            loss = mean_loss(total, targets, num_items_in_batch)

        terms = (token_losses, self.precision_cost()) if output_loss_terms else ()
        weights = attention.remembering.weights()
        output = LanguageModelOutput(loss, logits, cache_of(body), body.hidden_states, weights, *terms)
        return self._finish(output, return_dict)
