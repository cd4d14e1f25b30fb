"""The classifier's layers: token-context attention and the cognitive-load gate. It is copied into checkpoints.

Two things differ from BERT. Attention projects Q and V from a token branch, and K from a context branch (`branches`).
Each token's attention output is then scaled by a budget, which grows with its load (`LoadGate`).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration import TCAConfig
from .fast_ops import Dropout, softmax_with_entropy
from .modeling_common import at_least_fp32, masked_attention

UNSET = -1.0  # fills the IDF table and the fixed budgets until they are fitted
REMEDIES = {
    "idf": "The IDF table was never fitted. Call `fit_idf(rows of token ids)` on the training split, or train with "
    "TCATrainer, which does.",
    "fixed_budgets": "The fixed gate was never calibrated. Call `calibrate(budgets)` with the mean budgets of a "
    "trained adaptive model, or pass that model to TCATrainer as `adaptive_twin`.",
}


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
    """On a pretrained encoder it has no norm, so that a layer whose `dense` are zero changes nothing."""

    def __init__(self, inputs: int, config: TCAConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(inputs, config.hidden_size)
        self.dropout = Dropout(config.hidden_dropout_prob)
        has_norm = config.pretrained_encoder is None
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps) if has_norm else nn.Identity()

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
