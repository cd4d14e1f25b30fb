"""The configurations of the models. This file is copied into checkpoints."""

import inspect
import json
import math
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.activations import ACT2CLS

NEWEST_FORMAT = 2
INITIAL_DECAY = {"ours": 0.05, "paper": math.log1p(math.e)}  # by recipe; the paper's is softplus(1)
# θ times the context, for a pretrained model that is to learn its θ. At the longest distance τ = 10⁴·e⁻⁴ ≈ 180,
# which is too little noise to matter.
CONVERTED_FORGETTING = 4.0
# Its λ. So long a memory has a cost in the thousands, and this keeps λ · cost below the cross-entropy.
CONVERTED_PENALTY = 1e-4
LONGEST_DEFAULT_CONTEXT = 2048
# The fields that only one of the noisy memory's rivals has.
RIVAL_FIELDS = {
    "half_life": "fading",
    "alibi_slope": "alibi",
    "echoic_span": "fleeting",
    "fleeting_alpha": "fleeting",
    "fleeting_length": "fleeting",
}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


class CogformersConfig(PreTrainedConfig):
    """Checks its values, and names every class of its model in `auto_map`, whichever head is saved."""

    _auto_class = "AutoConfig"
    auto_classes: ClassVar[dict[str, str]] = {}

    format_version: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        self._refuse_misspellings(kwargs)
        self.fill_defaults()
        super().__post_init__(**kwargs)
        self.auto_map = dict(self.auto_classes)
        self.check()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """As in transformers, which applies the overrides unchecked."""
        cls._refuse_misspellings(kwargs)
        result = super().from_dict(config_dict, **kwargs)
        config = result[0] if isinstance(result, tuple) else result  # with return_unused_kwargs it is a pair
        config.check()
        return result

    @classmethod
    def own_fields(cls) -> list[str]:
        """Those that `PreTrainedConfig` lacks."""
        ours = [kind for kind in cls.__mro__ if issubclass(kind, CogformersConfig) and kind is not CogformersConfig]
        names = dict.fromkeys(name for kind in ours for name in inspect.get_annotations(kind))
        return [name for name in names if name != "auto_classes"]

    def change(self, **fields: Any) -> None:
        """Set fields, and check them."""
        for name, value in fields.items():
            if name not in self.own_fields():
                raise ValueError(f"{type(self).__name__} has no field {name!r}.")
            setattr(self, name, value)
        self.fill_defaults()
        self.check()

    def fill_defaults(self) -> None:
        """Fill in the fields whose default depends on others."""

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"format_version": self.least_format()}

    def least_format(self) -> int:
        """The oldest format that holds this model. A release refuses a newer one, whose fields it would ignore."""
        return 1

    def check(self) -> None:
        """Raise a ValueError that names the first invalid field."""
        self._require_counts("format_version")
        if self.format_version > NEWEST_FORMAT:
            raise ValueError(f"This checkpoint has format version {self.format_version}: upgrade cogformers.")

    @classmethod
    def _refuse_misspellings(cls, names: Iterable[str]) -> None:
        # Other tools store keys of their own in a config, so only a near miss of one of ours is an error.
        for name in names:
            if hasattr(cls, name) or name in cls.attribute_map or name.endswith("_token_id"):
                continue
            meant = get_close_matches(name, cls.own_fields(), n=1, cutoff=0.85)
            if meant:
                raise ValueError(f"{cls.__name__} has no field {name!r}. Did you mean {meant[0]!r}?")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"{type(self).__name__}: {name} must be {expected}, not {getattr(self, name)!r}.")

    def _require_counts(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self._require(name, type(value) is int and value >= 1, "a whole number of at least 1")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self._require(name, _is_number(value) and value > 0, "a number above 0")

    def _require_fractions(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self._require(name, _is_number(value) and 0 <= value < 1, "at least 0 and below 1")

    def _require_choices(self, **choices: Iterable[object]) -> None:
        for name, allowed in choices.items():
            self._require(name, getattr(self, name) in list(allowed), f"one of {', '.join(map(repr, allowed))}")


class MemoryConfig(CogformersConfig):
    """The fields of a limited memory. memory.py has the equations.

    Args:
        memory: "noisy" (the paper's), "fading", "alibi" or "fleeting".
        memory_noise: whether noise is drawn. By default only the noisy memory does, and without it that one is perfect.
        keep_first: whether a text's first token counts as at distance 0. Pretrained heads park attention there.
        training_context: the block length of training, over which the cost is averaged and texts are scored.
        logit_temperature: what the logits are divided by.
        precision_penalty: noisy: λ, the weight of the precision cost in `WMTrainer`'s loss.
        curve: noisy: "exponential" is the paper's τ0 · exp(−θ n), and "power" is τ0 · (1 + n)^−θ.
        initial_decay: noisy: the θ that every head starts from.
        base_precision: noisy: τ0, the precision of the current token.
        precision_floor: noisy: added to τ, so that the variance of a forgotten token stays finite.
        relative_noise: noisy: whether the noise's variance is multiplied by that of the head's values.
        half_life: fading: the distance at which half of a value is left.
        alibi_slope: alibi: a factor on every head's slope.
        echoic_span: fleeting: E, the number of tokens that are remembered in full.
        fleeting_alpha: fleeting: α, which makes the fading steeper.
        fleeting_length: fleeting: L, the distance at which nothing is left. By default it is the context.
    """

    keys_to_ignore_at_inference = ["past_key_values", "cache", "token_losses", "precision_cost"]

    memory: str = "noisy"
    memory_noise: bool | None = None
    keep_first: bool = False
    training_context: int | None = None
    logit_temperature: float = 1.0
    precision_penalty: float = 0.01
    curve: str = "exponential"
    initial_decay: float | None = None
    base_precision: float = 10_000.0
    precision_floor: float = 1e-4
    relative_noise: bool = False
    half_life: float = 30.0
    alibi_slope: float = 1.0
    echoic_span: int = 5
    fleeting_alpha: float = 2.0
    fleeting_length: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @property
    def max_positions(self) -> int:
        return getattr(self.get_text_config(), "max_position_embeddings", None) or sys.maxsize

    @property
    def context(self) -> int:
        """`training_context`, with its default filled in."""
        return self.training_context or self.max_positions

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if "memory" in kwargs:
            memory = kwargs.pop("memory")
            config_dict = config_dict | _fresh_memory(memory)
        return super().from_dict(config_dict, **kwargs)

    def change(self, **fields: Any) -> None:
        super().change(**_fresh_memory(fields["memory"]) | fields if "memory" in fields else fields)

    def fill_defaults(self) -> None:
        if self.memory_noise is None:
            self.memory_noise = self.memory == "noisy"
        if self.memory == "fleeting" and self.fleeting_length is None:
            self.fleeting_length = self.context

    def check(self) -> None:
        super().check()
        self._require_choices(memory=("noisy", "fading", "alibi", "fleeting"), curve=("exponential", "power"))
        self._require_choices(memory_noise=(True, False), keep_first=(True, False), relative_noise=(True, False))
        self._require_positive("base_precision", "precision_floor", "initial_decay")
        self._require_positive("half_life", "fleeting_alpha", "logit_temperature")
        self._require_counts("echoic_span")
        for name in ("precision_penalty", "alibi_slope"):
            self._require(name, _is_number(getattr(self, name)) and getattr(self, name) >= 0, "a number of at least 0")
        if self.training_context is not None:
            self._require_counts("training_context")
        self._require("training_context", 2 <= self.context <= self.max_positions, f"from 2 to {self.max_positions}")
        for name, owner in RIVAL_FIELDS.items():
            is_idle = self.memory != owner and getattr(self, name) != getattr(MemoryConfig, name)
            if is_idle:
                raise ValueError(f"{name} belongs to memory={owner!r}, and this memory is {self.memory!r}.")
        can_be_noisy = self.memory in ("noisy", "fading")
        self._require("memory_noise", can_be_noisy or not self.memory_noise, f"False under {self.memory}")
        if self.fleeting_length is not None:
            self._require_counts("fleeting_length")
            forgets = self.echoic_span < self.fleeting_length
            self._require("echoic_span", forgets, f"below the fleeting memory's length of {self.fleeting_length}")


def _fresh_memory(memory: str) -> dict[str, Any]:
    """What naming a memory sets: its own default for noise, and nothing left over of the other kinds."""
    others = {name: getattr(MemoryConfig, name) for name, owner in RIVAL_FIELDS.items() if owner != memory}
    return {"memory": memory, "memory_noise": None} | others


class WMGPT2Config(MemoryConfig):
    """GPT-2's fields, plus those of `MemoryConfig`. By default it has the paper's noisy memory.

    Args:
        recipe: how the model starts and is optimised; the equations are the same. "ours" is a long memory (θ = 0.05),
            attention that starts local, and Muon in `WMTrainer`. "paper" is θ = 1.313, GPT-2's random start and AdamW.
        bias: whether linear layers and layer norms have biases.
        attn_pdrop: always 0. The noise takes the place of attention dropout.
    """

    model_type = "wmgpt2"
    attribute_map = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    auto_classes: ClassVar[dict[str, str]] = {
        "AutoConfig": "configuration.WMGPT2Config",
        "AutoModel": "modeling_wmgpt2.WMGPT2Model",
        "AutoModelForCausalLM": "modeling_wmgpt2.WMGPT2ForCausalLM",
    }

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.0
    embd_pdrop: float = 0.0
    attn_pdrop: float = 0.0
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    bias: bool = True
    use_cache: bool = True
    tie_word_embeddings: bool = True
    recipe: str = "ours"

    def fill_defaults(self) -> None:
        super().fill_defaults()
        if self.initial_decay is None:
            self.initial_decay = INITIAL_DECAY.get(str(self.recipe))

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """A stored config that names no recipe was made with the paper's."""
        return super().from_dict({"recipe": "paper", **config_dict}, **kwargs)

    @classmethod
    def from_json_file(cls, json_file: str | Path) -> Any:
        return cls.from_dict(json.loads(Path(json_file).read_bytes()))

    @property
    def value_size(self) -> int:
        return self.n_embd // self.n_head

    def least_format(self) -> int:
        is_the_papers = self.memory == "noisy" and self.curve == "exponential"
        has_additions = self.keep_first or self.relative_noise or self.logit_temperature != 1
        return 1 if is_the_papers and not has_additions else 2

    def check(self) -> None:
        self._require_choices(recipe=INITIAL_DECAY)
        self._require_counts("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
        super().check()
        if self.n_inner is not None:
            self._require_counts("n_inner")
        self._require_positive("layer_norm_epsilon")
        self._require_fractions("resid_pdrop", "embd_pdrop")
        self._require_choices(activation_function=ACT2CLS, bias=(True, False))
        self._require("attn_pdrop", self.attn_pdrop == 0, "0, since noisy attention has no dropout")
        self._require("n_embd", self.n_embd % self.n_head == 0, f"a multiple of n_head ({self.n_head})")


class LimitedMemoryConfig(MemoryConfig):
    """The fields of `MemoryConfig`, around another family's config. `from_model` fills in the last two.

    Its defaults suit a model that was trained without the limit, and is to learn its θ.

    Args:
        text_config: the family's own config.
        value_size: the width of a head's values.
        has_plain_head: whether the logits are only a matrix times the last hidden states.
    """

    model_type = "limited_memory"
    sub_configs = {"text_config": AutoConfig}
    auto_classes: ClassVar[dict[str, str]] = {
        "AutoConfig": "configuration.LimitedMemoryConfig",
        "AutoModel": "modeling_limited.LimitedMemoryModel",
        "AutoModelForCausalLM": "modeling_limited.LimitedMemoryForCausalLM",
    }

    keep_first: bool = True
    relative_noise: bool = True
    precision_floor: float = 1.0
    precision_penalty: float = CONVERTED_PENALTY
    text_config: Any = None
    value_size: int = 64
    has_plain_head: bool = False

    @property
    def context(self) -> int:
        return self.training_context or min(self.max_positions, LONGEST_DEFAULT_CONTEXT)

    def fill_defaults(self) -> None:
        if not isinstance(self.text_config, PreTrainedConfig):
            stored = dict(self.text_config or {"model_type": "gpt2"})
            self.text_config = CONFIG_MAPPING[stored.pop("model_type")](**stored)
        super().fill_defaults()
        if self.initial_decay is None:
            self.initial_decay = CONVERTED_FORGETTING / self.context

    def least_format(self) -> int:
        return 2


class TCAConfig(CogformersConfig):
    """BERT's fields, plus the switches of token-context attention and the gate. The default is TCA-RMS-CLT.

    Args:
        attention_type: "tca" projects Q and V from the token branch and K from the context branch; "self" is BERT.
        branch_form: "gated" (our reconstruction of the paper's) or "wave" (Wave Network's ungated pair).
        branch_norm: "rms", "layer" or "none". Neither norm has a gain or a bias.
        branch_norm_scope: the projections whose input is normalised: "qkv", "qk" or "v".
        gate: "clt" scales each token's attention output by its budget; "fixed" by one calibrated constant a layer.
        load_weights: the weights of attention entropy, uncertainty and IDF in the load. They sum to 1.
        min_budget: the budget at zero load.
        detach_load: whether gradients stop at the load.
        text_pairs: whether it was trained on pairs of texts, if known. `predict` then asks for the same.
        pretrained_encoder: the config of an encoder under the layers, which `from_encoder` fills in.
        pairs_apart: whether that encoder reads each text of a pair alone, and a second head compares them. It needs
            `sep_token_id`.
    """

    model_type = "tca"
    keys_to_ignore_at_inference = ["budgets", "signals", "diagnostics"]
    auto_classes: ClassVar[dict[str, str]] = {
        "AutoConfig": "configuration.TCAConfig",
        "AutoModel": "modeling_tca.TCAModel",
        "AutoModelForSequenceClassification": "modeling_tca.TCAForSequenceClassification",
    }

    vocab_size: int = 30522
    hidden_size: int = 256
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    intermediate_size: int = 1024
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    sep_token_id: int | None = None

    attention_type: str = "tca"
    branch_form: str = "gated"
    branch_norm: str = "rms"
    branch_norm_scope: str = "qkv"
    branch_norm_eps: float = 1e-6
    gate: str = "clt"
    load_weights: tuple[float, ...] | list[float] = (0.4, 0.4, 0.2)
    min_budget: float = 0.3
    detach_load: bool = False
    text_pairs: bool | None = None
    pretrained_encoder: dict[str, Any] | None = None
    pairs_apart: bool = False

    def encoder_config(self) -> PreTrainedConfig:
        """That of the pretrained encoder, with this config's vocabulary and dropout."""
        fields = dict(self.pretrained_encoder or {}) | {"vocab_size": self.vocab_size}
        for name, value in fields.items():
            if "dropout" in name and _is_number(value):
                fields[name] = float(
                    self.attention_probs_dropout_prob if "attention" in name else self.hidden_dropout_prob
                )
        return CONFIG_MAPPING[fields.pop("model_type")](**fields)

    def least_format(self) -> int:
        return 1 if self.pretrained_encoder is None else 2

    def check(self) -> None:
        super().check()
        self._require_counts("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_labels")
        self._require_counts("intermediate_size", "max_position_embeddings", "type_vocab_size")
        self._require_positive("layer_norm_eps", "branch_norm_eps")
        self._require_fractions("hidden_dropout_prob", "attention_probs_dropout_prob", "min_budget")
        self._require_choices(
            hidden_act=ACT2CLS,
            attention_type=("tca", "self"),
            branch_form=("gated", "wave"),
            branch_norm=("rms", "layer", "none"),
            branch_norm_scope=("qkv", "qk", "v"),
            gate=("clt", "fixed", "none"),
            detach_load=(True, False),
            pairs_apart=(True, False),
        )
        can_part = self.pretrained_encoder is not None and self.sep_token_id is not None
        self._require("pairs_apart", can_part or not self.pairs_apart, "False without an encoder and a sep_token_id")
        if self.pretrained_encoder is not None:
            width = getattr(self.encoder_config(), "hidden_size", None)
            self._require("hidden_size", self.hidden_size == width, f"that of the pretrained encoder ({width})")
        heads = self.num_attention_heads
        self._require("hidden_size", self.hidden_size % heads == 0, f"a multiple of num_attention_heads ({heads})")
        weights = self.load_weights
        three = isinstance(weights, list | tuple) and len(weights) == 3 and all(map(_is_number, weights))
        valid = three and min(weights) >= 0 and math.isclose(sum(weights), 1, abs_tol=1e-6)
        self._require("load_weights", valid, "three numbers, none negative, that sum to 1")
