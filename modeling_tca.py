"""A BERT-shaped classifier with token-context attention and a cognitive-load gate. It is copied into checkpoints.

"Cognitive Load-Informed Attention Budgets Across Self-Attention and Token–Context Attention", Mathematics, 2026.

Two things differ from BERT. Attention projects Q and V from a token branch, and K from a context branch (`branches`).
Each token's attention output is then scaled by a budget, which grows with its load (`LoadGate`).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput, SequenceClassifierOutput

from .configuration import TCAConfig
from .fast_ops import Dropout, softmax_with_entropy
from .modeling_common import CogformersModel, at_least_fp32, embed, masked_attention, token_positions

UNSET = -1.0  # fills the IDF table and the fixed budgets until they are fitted
REMEDIES = {
    "idf": "The IDF table was never fitted. Call `fit_idf(rows of token ids)` on the training split, or train with "
    "TCATrainer, which does.",
    "fixed_budgets": "The fixed gate was never calibrated. Call `calibrate(budgets)` with the mean budgets of a "
    "trained adaptive model, or pass that model to TCATrainer as `adaptive_twin`.",
}


@dataclass
class TCAModelOutput(BaseModelOutput):
    """Beside the usual fields, on request, one tensor a layer.

    Args:
        budgets: [batch, length], the factor on each token's attention output.
        signals: [batch, length, 3], its attention entropy, uncertainty and IDF.
        diagnostics: [batch, length, 3], its scores' standard deviation, and the RMS of its token and context branch.
    """

    budgets: tuple[Tensor, ...] | None = None
    signals: tuple[Tensor, ...] | None = None
    diagnostics: tuple[Tensor, ...] | None = None


@dataclass
class TCAClassifierOutput(SequenceClassifierOutput):
    """The last three fields are those of `TCAModelOutput`."""

    budgets: tuple[Tensor, ...] | None = None
    signals: tuple[Tensor, ...] | None = None
    diagnostics: tuple[Tensor, ...] | None = None


class LayerOutput(NamedTuple):
    hidden: Tensor
    attentions: Tensor | None
    budgets: Tensor | None
    entropy: Tensor | None
    diagnostics: Tensor | None


def directional_gate(x: Tensor, phase: Tensor) -> Tensor:
    """The bounded directional gate. This formula is a reconstruction: the paper's own was not available."""
    return x.tanh() * phase


def branches(x: Tensor, real: Tensor, form: str) -> tuple[Tensor, Tensor]:
    """The token and the context branch of x, [batch, length, features], over the real tokens of each row."""
    squares = x * x
    total = (squares * real[..., None]).sum(1, keepdim=True)  # G²
    tiny = 1e-24  # A lone token has G² = x², where the root's gradient is infinite.
    others = F.threshold(total - squares, tiny, tiny).sqrt()
    if form == "wave":
        return x, others
    magnitude = (total + tiny).sqrt()
    angle = directional_gate(x, phase=torch.atan2(others, x))
    return magnitude * angle.cos(), magnitude * angle.sin()


def margin_uncertainty(logits: Tensor) -> Tensor:
    """1 − (p₁ − p₂), for the two likeliest classes. A single logit is compared with 0."""
    logits = F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits
    first, second = at_least_fp32(logits).softmax(-1).topk(2).values.unbind(-1)
    return 1 - (first - second)


class TCAEmbeddings(nn.Module):
    def __init__(self, config: TCAConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, words: Tensor, token_type_ids: Tensor, position_ids: Tensor) -> Tensor:
        x = words + self.token_type_embeddings(token_type_ids) + self.position_embeddings(position_ids)
        return self.dropout(self.LayerNorm(x))


class TCAAttention(nn.Module):
    def __init__(self, config: TCAConfig) -> None:
        super().__init__()
        self.config = config
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = Dropout(config.attention_probs_dropout_prob)

    def forward(self, x: Tensor, real: Tensor, budget_without_entropy: Tensor | None, inspect: bool) -> LayerOutput:
        """The entropy's share of the budget is added here. `inspect` asks for the weights and the diagnostics."""
        config = self.config
        token = context = at_least_fp32(x)
        if config.attention_type == "tca":
            token, context = branches(token, real, config.branch_form)
        q, k, v = self._project(token, context, x.dtype)
        visible = (real | ~real.any(1, keepdim=True))[:, None, None]  # an empty text attends to its padding

        entropy_weight = config.load_weights[0] if config.gate == "clt" else 0
        dropout = self.dropout.p if self.training else 0.0
        weights = entropy = diagnostics = None
        if entropy_weight or inspect or (dropout and x.device.type == "cpu"):  # a CPU has no fused dropout
            scores = (q * q.shape[-1] ** -0.5) @ k.mT
            if inspect:
                diagnostics = torch.stack([_dispersion(scores, visible), _rms(token), _rms(context)], -1).detach()
            scores += torch.zeros_like(visible, dtype=scores.dtype).masked_fill_(~visible, -torch.inf)
            weights, head_entropies = softmax_with_entropy(scores)
            entropy = _relative_entropy(head_entropies, real)
            z = self.dropout(weights) @ v
        else:
            z = masked_attention(q, k, v, visible, dropout_p=dropout)

        z = z.transpose(1, 2).flatten(2)
        budget = budget_without_entropy
        if budget is not None:
            if entropy is not None and entropy_weight:
                budget = budget + (1 - config.min_budget) * entropy_weight * entropy
            budget = budget.detach() if config.detach_load else budget
            z = z * budget[..., None].to(z.dtype)
        return LayerOutput(z, weights if inspect else None, budget, entropy, diagnostics)

    def _project(self, token: Tensor, context: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Q and V from the token branch and K from the context branch, each [batch, heads, length, head size]."""
        scope = self.config.branch_norm_scope
        normal_token = self._normalise(token)
        q = self.query((normal_token if "q" in scope else token).to(dtype))
        k = self.key((self._normalise(context) if "k" in scope else context).to(dtype))
        v = self.value((normal_token if "v" in scope else token).to(dtype))
        return [part.unflatten(-1, (self.config.num_attention_heads, -1)).transpose(1, 2) for part in (q, k, v)]

    def _normalise(self, branch: Tensor) -> Tensor:
        if self.config.branch_norm == "none":
            return branch
        norm = F.rms_norm if self.config.branch_norm == "rms" else F.layer_norm
        return norm(branch, branch.shape[-1:], eps=self.config.branch_norm_eps)


def _relative_entropy(head_entropies: Tensor, real: Tensor) -> Tensor:
    """The mean over heads, as a share of uniform attention's log(real tokens). It is 0 for a text of one token."""
    entropy = at_least_fp32(head_entropies).mean(1)
    tokens = real.sum(1, keepdim=True).to(entropy.dtype)
    return (entropy * (tokens > 1) / tokens.clamp(min=2).log()).clamp(max=1)


def _rms(branch: Tensor) -> Tensor:
    return branch.square().mean(-1).sqrt()


def _dispersion(scores: Tensor, visible: Tensor) -> Tensor:
    """The standard deviation of each query's scores over the real keys, averaged over heads."""
    scores = at_least_fp32(scores.detach())
    share = visible.to(scores.dtype) / visible.sum(-1, keepdim=True)
    deviations = scores - (scores * share).sum(-1, keepdim=True)
    return (deviations.square() * share).sum(-1).sqrt().mean(1)


class AddAndNorm(nn.Module):
    def __init__(self, inputs: int, config: TCAConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(inputs, config.hidden_size)
        self.dropout = Dropout(config.hidden_dropout_prob)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(residual + self.dropout(self.dense(x)))


class TCALayer(GradientCheckpointingLayer):
    def __init__(self, config: TCAConfig) -> None:
        super().__init__()
        # The dictionaries give the weights BERT's names.
        self.attention = nn.ModuleDict({"self": TCAAttention(config), "output": AddAndNorm(config.hidden_size, config)})
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(config.hidden_size, config.intermediate_size)})
        self.act = ACT2FN[config.hidden_act]
        self.output = AddAndNorm(config.intermediate_size, config)

    def forward(self, x: Tensor, real: Tensor, budget: Tensor | None, inspect: bool) -> tuple[Tensor | None, ...]:
        attended, *details = self.attention["self"](x, real, budget, inspect)
        x = self.attention["output"](attended, x)
        return self.output(self.act(self.intermediate["dense"](x)), x), *details


class LoadGate(nn.Module):
    """load = weights · (attention entropy, uncertainty, IDF), and budget = min_budget + (1 − min_budget) · load.

    This module holds the fitted constants, and gives the part of a budget that is known before attention.
    """

    idf: Tensor
    fixed_budgets: Tensor

    def __init__(self, config: TCAConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("idf", torch.full([config.vocab_size], UNSET, dtype=torch.float32))
        self.register_buffer("fixed_budgets", torch.full([config.num_hidden_layers], UNSET, dtype=torch.float32))
        self.checked: set[str] = set()

    def forward(self, layer: int, uncertainty: Tensor, input_ids: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """The budget without the entropy's share (None without a gate), and the tokens' IDF."""
        config = self.config
        _, uncertainty_weight, idf_weight = config.load_weights
        idf = torch.zeros_like(uncertainty) if input_ids is None else self.idf[input_ids].to(uncertainty.dtype)
        if config.gate == "none":
            return None, idf
        if config.gate == "fixed":
            self._require("fixed_budgets")
            return self.fixed_budgets[layer].expand_as(uncertainty), idf
        if idf_weight:
            if input_ids is None:
                raise ValueError("The gate looks up each token's IDF, so pass input_ids beside inputs_embeds.")
            self._require("idf")
        load = uncertainty_weight * uncertainty + idf_weight * idf
        return config.min_budget + (1 - config.min_budget) * load, idf

    def is_set(self, name: str) -> bool:
        return bool(self.get_buffer(name).min() >= 0)

    @torch.compiler.assume_constant_result
    def _require(self, name: str) -> None:
        if name not in self.checked and not self.is_set(name):
            raise ValueError(REMEDIES[name])
        self.checked.add(name)  # Looking stalls a GPU, so it is done once.


class TCAPreTrainedModel(CogformersModel):
    config_class = TCAConfig
    base_model_prefix = "bert"
    _no_split_modules = ["TCAEmbeddings", "TCALayer"]
    _keep_in_fp32_modules_strict = ["idf", "fixed_budgets"]

    def fit_idf(self, rows: Iterable[Sequence[int] | Tensor], special_token_ids: Iterable[int] = ()) -> None:
        """Fit the IDF table on the training split's rows of token ids. Padding and the ids that you name get 0."""
        table = self.base_model.gate.idf
        documents = [set(row.tolist() if hasattr(row, "tolist") else row) for row in rows]
        ids = torch.tensor(list(chain.from_iterable(documents)), dtype=torch.long)
        if not len(ids) or ids.min() < 0 or ids.max() >= len(table):
            raise ValueError(f"fit_idf needs rows of token ids from 0 to {len(table) - 1}.")
        idf = torch.log(len(documents) / (1 + ids.bincount(minlength=len(table)).double()))
        idf = (idf - idf.min()) / (idf.max() - idf.min()).clamp(min=1e-12)
        idf[[token for token in (*special_token_ids, self.config.pad_token_id) if token is not None]] = 0
        table.copy_(idf)

    def calibrate(self, budgets: Sequence[float] | Tensor) -> None:
        """Freeze the fixed gate at one budget a layer."""
        table = self.base_model.gate.fixed_budgets
        values = torch.as_tensor(budgets, dtype=table.dtype)
        if values.shape != table.shape or not ((values >= 0) & (values <= 1)).all():
            raise ValueError(f"calibrate needs {len(table)} budgets from 0 to 1, one a layer, not {values.tolist()}.")
        table.copy_(values)

    def reset_head(self) -> None:
        head = self.base_model.classifier
        head.weight.detach().normal_(std=self.config.initializer_range)
        head.bias.detach().zero_()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """As in transformers. A new token counts as the rarest, since training never saw it."""
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        gate = self.base_model.gate
        added = len(embeddings.weight) - len(gate.idf)
        gate.idf = F.pad(gate.idf, (0, added), value=1 if gate.is_set("idf") else UNSET)
        return embeddings

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LoadGate):
            init.constant_(module.idf, UNSET)
            init.constant_(module.fixed_budgets, UNSET)


class TCAModel(TCAPreTrainedModel):
    """The encoder. It owns the classification head too, because the gate asks the head how sure it is."""

    _auto_class = "AutoModel"

    def __init__(self, config: TCAConfig) -> None:
        super().__init__(config)
        self.embeddings = TCAEmbeddings(config)
        layers = nn.ModuleList(TCALayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layer": layers})
        self.gate = LoadGate(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.gradient_checkpointing = False
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings.word_embeddings = value

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        output_budgets: bool = False,
        output_diagnostics: bool = False,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> TCAModelOutput:
        """As BERT's forward. `output_budgets` adds `budgets`; `output_diagnostics` adds `signals` and `diagnostics`."""
        config = self.config
        output_attentions = self._output_flag("output_attentions", output_attentions)
        output_hidden_states = self._output_flag("output_hidden_states", output_hidden_states)
        words = embed(self.get_input_embeddings(), input_ids if inputs_embeds is None else None, inputs_embeds)
        if words.shape[1] > config.max_position_embeddings:
            raise ValueError(
                f"A text of {words.shape[1]} tokens is past the model's limit of {config.max_position_embeddings}. "
                "Tokenize with truncation=True."
            )
        real = torch.ones_like(words[..., 0], dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if real.shape != words.shape[:2]:
            raise ValueError(f"attention_mask must be {[*words.shape[:2]]}, not {[*real.shape]}.")
        types = torch.zeros_like(real, dtype=torch.long) if token_type_ids is None else token_type_ids
        x = self.embeddings(words, types, token_positions(real) if position_ids is None else position_ids)

        asks_head = output_diagnostics or (config.gate == "clt" and config.load_weights[1] > 0)
        states, attentions, budgets, signals, diagnostics = [], [], [], [], []
        for index, layer in enumerate(self.encoder["layer"].children()):
            if output_hidden_states:
                states.append(x)
            uncertainty = (
                margin_uncertainty(self.classifier(x)) if asks_head else at_least_fp32(torch.zeros_like(x[..., 0]))
            )
            budget, idf = self.gate(index, uncertainty, input_ids)
            result = LayerOutput(*layer(x, real, budget, output_attentions or output_diagnostics))
            x = result.hidden
            attentions.append(result.attentions)
            budgets.append(torch.ones_like(uncertainty) if result.budgets is None else result.budgets)
            diagnostics.append(result.diagnostics)
            if output_diagnostics and result.entropy is not None:
                signals.append(torch.stack([result.entropy, uncertainty, idf.masked_fill(idf < 0, torch.nan)], -1))

        output = TCAModelOutput(
            x,
            (*states, x) if output_hidden_states else None,
            tuple(attentions) if output_attentions else None,
            tuple(budgets) if output_budgets else None,
            tuple(signals) if output_diagnostics else None,
            tuple(diagnostics) if output_diagnostics else None,
        )
        return self._finish(output, return_dict)


class TCAForSequenceClassification(TCAPreTrainedModel):
    """A linear head on the mean of the real tokens. Labels are class indices, or rows of 0 and 1 for multi-label."""

    _auto_class = "AutoModelForSequenceClassification"
    accepts_loss_kwargs = False  # the loss is a mean, which Trainer must scale itself

    def __init__(self, config: TCAConfig) -> None:
        super().__init__(config)
        self.bert = TCAModel(config)
        dropout = config.classifier_dropout
        self.dropout = Dropout(config.hidden_dropout_prob if dropout is None else dropout)
        self.post_init()

    @classmethod
    def from_encoder(
        cls, name: str, embeddings_only: bool | None = None, **config: Any
    ) -> "TCAForSequenceClassification":
        """Start from a BERT checkpoint. Keywords are config fields, or options of `from_pretrained`.

        By default only plain self-attention takes the whole encoder, and anything else its embeddings.
        """
        loading = cls._take_loading_options(config)
        source, _ = PreTrainedConfig.get_config_dict(name, **loading)
        if source.get("model_type") != "bert" or source.get("position_embedding_type", "absolute") != "absolute":
            raise ValueError(f"{name} is not a BERT checkpoint: its model_type is {source.get('model_type')!r}.")
        fields = {key: value for key, value in source.items() if key in TCAConfig.__annotations__}
        whole = TCAConfig(**fields | config)
        if whole.takes_whole_encoder(embeddings_only):
            model = cls._from_foreign(name, whole, new=("classifier", "gate"), **loading)
            model.reset_head()  # a fine-tuned BERT brings one for another task
            return model
        shallow = TCAConfig(**fields | {"num_hidden_layers": 1})
        donor = TCAModel._from_foreign(name, shallow, new=("classifier", "gate"), **loading)
        model = cls(TCAConfig(**fields | {"num_hidden_layers": TCAConfig.num_hidden_layers} | config))
        model.bert.embeddings.load_state_dict(donor.embeddings.state_dict())
        return model.to(donor.device, donor.dtype).eval()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> TCAClassifierOutput:
        body = self.bert(
            input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, return_dict=True, **kwargs
        )
        hidden = at_least_fp32(body.last_hidden_state)
        real = torch.ones_like(hidden[..., :1]) if attention_mask is None else attention_mask[..., None].to(hidden)
        pooled = (hidden * real).sum(1) / real.sum(1).clamp(min=1)
        logits = self.bert.classifier(self.dropout(pooled).to(body.last_hidden_state.dtype))
        loss = None if labels is None else self.label_loss(logits, labels)
        details = body.hidden_states, body.attentions, body.budgets, body.signals, body.diagnostics
        return self._finish(TCAClassifierOutput(loss, logits, *details), return_dict)

    def label_loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        config = self.config
        logits = at_least_fp32(logits)
        labels = labels.to(logits.device)
        if config.problem_type is None:  # as BERT decides it; pipelines read it to choose between softmax and sigmoid
            kind = "multi_label" if labels.shape == logits.shape else "single_label"
            config.problem_type = "regression" if config.num_labels == 1 else f"{kind}_classification"
        if config.problem_type == "single_label_classification":
            return F.cross_entropy(logits, labels.flatten(), reduction=reduction)
        loss = F.mse_loss if config.problem_type == "regression" else F.binary_cross_entropy_with_logits
        return loss(logits, labels.view_as(logits).to(logits.dtype), reduction=reduction)
