"""A BERT-shaped classifier with token-context attention and a cognitive-load gate. It is copied into checkpoints.

"Cognitive Load-Informed Attention Budgets Across Self-Attention and Token–Context Attention", Mathematics, 2026.

The layers (`modeling_tca_layers`) stand on embeddings, as in the paper, or on a pretrained encoder
(`modeling_tca_encoder`).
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
from transformers.modeling_outputs import BaseModelOutput, SequenceClassifierOutput

from .configuration import TCAConfig
from .fast_ops import Dropout, faster_linear_layers
from .modeling_common import CogformersModel, at_least_fp32, embed, token_positions
from .modeling_tca_encoder import (
    build_encoder,
    check_copy,
    fields_on_top,
    load_encoder,
    read_apart,
    run_encoder,
    texts_of_pairs,
)
from .modeling_tca_layers import UNSET, AddAndNorm, LayerOutput, LoadGate, TCAEmbeddings, TCALayer, margin_uncertainty

MANY_TOKENS = 128  # For fewer, routing the linear layers costs more than it saves.
PAIR_FEATURES = 3  # for each hidden feature: the difference of a pair's texts, its size, and their product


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


class Pooled(NamedTuple):
    """What the heads read."""

    mean: Tensor  # of the real tokens
    comparison: Tensor | None  # of a pair's texts, where they are read apart


def _mean(hidden: Tensor, chosen: Tensor) -> Tensor:
    hidden = at_least_fp32(hidden)
    weights = chosen[..., None].to(hidden)
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)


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
        """On a pretrained encoder the new head is zero, which tells `TCATrainer` to fit it before all else."""
        head = self.base_model.classifier
        head.bias.detach().zero_()
        if self.config.pretrained_encoder is None:
            head.weight.detach().normal_(std=self.config.initializer_range)
            return
        head.weight.detach().zero_()
        if self.config.pairs_apart:
            self.base_model.pair_head.weight.detach().zero_()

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
        if config.pretrained_encoder is None:
            self.embeddings = TCAEmbeddings(config)
        else:
            self.pretrained = build_encoder(config)
        layers = nn.ModuleList(TCALayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layer": layers})
        self.gate = LoadGate(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        if config.pairs_apart:
            self.pair_head = nn.Linear(PAIR_FEATURES * config.hidden_size, config.num_labels, bias=False)
        self.gradient_checkpointing = False
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        if self.config.pretrained_encoder is None:
            return self.embeddings.word_embeddings
        return self.pretrained.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        if self.config.pretrained_encoder is None:
            self.embeddings.word_embeddings = value
        else:
            self.pretrained.set_input_embeddings(value)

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
        positions = token_positions(real) if position_ids is None else position_ids
        if config.pretrained_encoder is None:
            x = self.embeddings(words, types, positions)
        elif config.pairs_apart:
            x = read_apart(self.pretrained, words, texts_of_pairs(input_ids, real, config))
        else:
            x = run_encoder(self.pretrained, words, real, types, positions)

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
        """New layers on top of an intact encoder. Keywords are config fields, or options of `from_pretrained`.

        Args:
            embeddings_only: for a BERT, True takes only its embeddings, and False turns its own layers into ours.
        """
        loading = cls._take_loading_options(config)
        if embeddings_only is not None:
            return cls._from_parts_of_bert(name, embeddings_only, config, loading)
        encoder = load_encoder(name, **loading)
        fields = fields_on_top(encoder)
        for fixed in ("vocab_size", "pretrained_encoder"):
            if config.get(fixed, fields[fixed]) != fields[fixed]:
                raise ValueError(f"{fixed} is that of the encoder, and cannot be changed here.")
        with torch.random.fork_rng([]):  # Always the same new layers, so that an adapter fits them again.
            torch.default_generator.manual_seed(0)
            model = cls(TCAConfig(**fields | config)).eval()
        model.to(encoder.device, encoder.dtype)
        model.bert.pretrained.load_state_dict(encoder.state_dict())
        check_copy(model.bert.pretrained, encoder, name)
        for module in model.bert.encoder.modules():
            if isinstance(module, AddAndNorm):  # Each new layer starts as the identity.
                module.dense.weight.detach().zero_()
        model.reset_head()
        return model

    @classmethod
    def _from_parts_of_bert(
        cls, name: str, embeddings_only: bool, config: dict[str, Any], loading: dict[str, Any]
    ) -> "TCAForSequenceClassification":
        source, _ = PreTrainedConfig.get_config_dict(name, **loading)
        if source.get("model_type") != "bert" or source.get("position_embedding_type", "absolute") != "absolute":
            raise ValueError(f"{name} is not a BERT checkpoint: its model_type is {source.get('model_type')!r}.")
        fields = {key: value for key, value in source.items() if key in TCAConfig.__annotations__}
        if not embeddings_only:
            model = cls._from_foreign(name, TCAConfig(**fields | config), new=("classifier", "gate"), **loading)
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
        head = self.bert.classifier
        is_large = input_ids is not None and not torch.compiler.is_compiling() and input_ids.numel() >= MANY_TOKENS
        with faster_linear_layers(head, is_large):
            body = self.bert(
                input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, return_dict=True, **kwargs
            )
        hidden = body.last_hidden_state
        pooled = self.pool(hidden, input_ids, attention_mask)
        logits = head(self.dropout(pooled.mean).to(hidden.dtype))
        if pooled.comparison is not None:
            logits = logits + self.bert.pair_head(self.dropout(pooled.comparison).to(hidden.dtype))
        loss = None if labels is None else self.label_loss(logits, labels)
        details = body.hidden_states, body.attentions, body.budgets, body.signals, body.diagnostics
        return self._finish(TCAClassifierOutput(loss, logits, *details), return_dict)

    def pool(self, hidden: Tensor, input_ids: Tensor | None, attention_mask: Tensor | None) -> Pooled:
        real = torch.ones_like(hidden[..., 0], dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if not self.config.pairs_apart:
            return Pooled(_mean(hidden, real), None)
        first, second = (
            F.normalize(_mean(hidden, text), dim=-1) for text in texts_of_pairs(input_ids, real, self.config)
        )
        comparison = torch.cat([first - second, (first - second).abs(), first * second], -1)
        return Pooled(_mean(hidden, real), comparison)

    def label_loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        config = self.config
        logits = at_least_fp32(logits)
        labels = labels.to(logits.device)
        if config.problem_type is None:  # as BERT decides it; pipelines read it to choose between softmax and sigmoid
            kind = "multi_label" if labels.shape == logits.shape else "single_label"
            config.problem_type = "regression" if config.num_labels == 1 else f"{kind}_classification"
        if config.problem_type == "single_label_classification":
            are_probabilities = labels.is_floating_point() and labels.shape == logits.shape  # as a teacher gives
            return F.cross_entropy(logits, labels if are_probabilities else labels.flatten(), reduction=reduction)
        loss = F.mse_loss if config.problem_type == "regression" else F.binary_cross_entropy_with_logits
        return loss(logits, labels.view_as(logits).to(logits.dtype), reduction=reduction)
