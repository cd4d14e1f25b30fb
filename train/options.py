"""The options of the training commands, with the presets and the named conditions."""

from typing import Annotated, Any, Literal

from ..common.options import Count, Fraction, InputOptions, NotNegative, Options, Positive, Seed, doc, suggestion
from ..errors import InputError

_SA = {"attention_type": "self", "branch_norm": "none", "gate": "none"}
_TCA = _SA | {"attention_type": "tca"}
_RMS = _TCA | {"branch_norm": "rms"}
_CLT: dict[str, Any] = {"gate": "clt"}
_CLTE = _CLT | {"load_weights": [1.0, 0.0, 0.0]}

CONDITIONS: dict[str, dict[str, Any]] = {
    "sa": _SA,
    "sa-clt": _SA | _CLT,
    "tca": _TCA,
    "tca-clt": _TCA | _CLT,
    "tca-rms": _RMS,
    "tca-rms-clt": _RMS | _CLT,
    "tca-rms-fixed": _RMS | {"gate": "fixed"},
    "sa-clte": _SA | _CLTE,
    "tca-clte": _TCA | _CLTE,
    "tca-rms-clte": _RMS | _CLTE,
    "sa-rms": _SA | {"branch_norm": "rms"},
    "tca-layernorm": _TCA | {"branch_norm": "layer"},
    "tca-rms-qk": _RMS | {"branch_norm_scope": "qk"},
    "tca-rms-v": _RMS | {"branch_norm_scope": "v"},
    "tca-rms-clt-detached": _RMS | _CLT | {"detach_load": True},
}
ADAPTIVE_TWINS = {"tca-rms-fixed": "tca-rms-clt"}

# What an option of `train lm` is when the user does not say. A pretrained model has an entry of its own.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "config": {"n_layer": 2, "n_head": 4, "n_embd": 128},
        "recipe": "ours",
        "context": 128,
        "vocab_size": 4096,
        "batch_size": 16,
        "epochs": 1,
    },
    "small": {
        "config": {"n_layer": 6, "n_head": 6, "n_embd": 384},
        "recipe": "ours",
        "context": 256,
        "vocab_size": 16384,
        "batch_size": 16,
        "epochs": 3,
    },
    "paper": {
        "config": {"n_layer": 12, "n_head": 12, "n_embd": 768, "bias": False, "activation_function": "gelu"},
        "recipe": "paper",
        "context": 512,
        "tokenizer": "openai-community/gpt2",
        "batch_size": 128,
        "max_steps": 16_000,
        "arguments": {"warmup_steps": 500},
    },
}
GPT2_VOCAB_SIZE = 50_257
PAPER_VOCAB_SIZE = 50_304  # the same, padded to a multiple of 64
ADAMW_RATES = {"tiny": 3e-3, "small": 1e-3, "paper": 6e-4}
MUON_RATES = {"tiny": 1.2e-2, "small": 5e-3, "paper": 2e-3}
PRETRAINED_LM = {"batch_size": 8, "learning_rate": 5e-5, "epochs": 1}

# The classifier's defaults, by what it starts from. A small table gets more epochs, to reach `least_steps`,
# and `token_dropout` is the most that long texts get.
CLASSIFIER_SHAPE = {
    **{"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
_RECIPE = ("learning_rate", "batch_size", "epochs", "least_steps", "token_dropout", "weight_average")
RECIPES: dict[str, dict[str, Any]] = {
    "scratch": dict(zip(_RECIPE, (5e-4, 32, 3, 400, 0.25, 0.2), strict=True)),
    "embeddings": dict(zip(_RECIPE, (3e-4, 64, 3, 400, 0.25, 0.0), strict=True)),
    "whole": dict(zip(_RECIPE, (1e-4, 64, 2, 150, 0.0, 0.0), strict=True)),
}


class TrainOptions(InputOptions, kw_only=True, frozen=True):
    """Options of both training commands."""

    from_model: Annotated[str | None, doc("Checkpoint to start from: a folder or a name on the Hub.")] = None
    revision: Annotated[str | None, doc("Branch, tag or commit of that checkpoint on the Hub.")] = None
    device: Annotated[str | None, doc("Such as cpu, cuda or mps. The default is the accelerator, if any.")] = None
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        doc("Type of the matrix products; weights stay in float32. The default is bfloat16 where that is faster."),
    ] = None
    data_config: Annotated[str | None, doc("Configuration of a Hub data set.")] = None
    text_column: Annotated[str | None, doc("Column of the texts.")] = None
    tokenizer: Annotated[str | None, doc("Tokenizer to use. By default one is trained on the training data.")] = None
    vocab_size: Annotated[Count | None, doc("Most tokens in a trained tokenizer.")] = None
    min_rows: Annotated[
        Count, doc("Fewest rows or lines that a trained tokenizer's token must occur in, so that rare names stay out.")
    ] = 5
    epochs: Annotated[Positive | None, doc("Passes over the training data.")] = None
    max_steps: Annotated[Count | None, doc("Optimiser steps, instead of epochs.")] = None
    batch_size: Annotated[Count | None, doc("Examples in an optimiser step, over all processes.")] = None
    learning_rate: Annotated[Positive | None, doc("Peak learning rate.")] = None
    seed: Annotated[Seed, doc("Seed of the weights, the batch order, dropout and noise.")] = 0
    config: Annotated[dict[str, Any], doc("A field of the model's config, as NAME=VALUE. Repeatable.")] = {}
    arguments: Annotated[dict[str, Any], doc("Any field of TrainingArguments, as NAME=VALUE. Repeatable.")] = {}
    push_to_hub: Annotated[str | None, doc("Repository to push the model to, as OWNER/NAME.")] = None
    public: Annotated[bool, doc("Make a new repository public.")] = False


class LMOptions(TrainOptions, kw_only=True, frozen=True):
    preset: Annotated[
        Literal["tiny", "small", "paper"] | None, doc("Shape and schedule of a new model. The default is small.")
    ] = None
    recipe: Annotated[
        Literal["ours", "paper"] | None,
        doc("How a new model starts and is optimised. The default is ours, except under the paper preset."),
    ] = None
    penalty: Annotated[
        NotNegative | None, doc("λ, the weight of the precision cost. The default is 0.01, or 0.0001 from a GPT-2.")
    ] = None
    noise: Annotated[bool | None, doc("Remember with noise, as a new model does. Without it is a plain GPT-2.")] = None
    context: Annotated[Count | None, doc("Tokens in a training block.")] = None
    decay_learning_rate: Annotated[
        NotNegative | None,
        doc("Peak learning rate of θ; 0 freezes it. By default θ rises only as fast as the weights can follow."),
    ] = None
    unwrap: Annotated[bool, doc("Join the hard-wrapped lines of each paragraph in text files.")] = False
    verbatim: Annotated[bool, doc("Take WikiText as it is stored, and not as articles in ordinary spelling.")] = False


class ClassifierOptions(TrainOptions, kw_only=True, frozen=True):
    condition: Annotated[str | None, doc(f"One of {', '.join(CONDITIONS)}. The default is tca-rms-clt.")] = None
    encoder: Annotated[
        Literal["whole", "embeddings"] | None,
        doc("What --from takes of a BERT. The default is whole for sa, sa-clt and sa-clte, otherwise embeddings."),
    ] = None
    pair_column: Annotated[str | None, doc("Column of the second text of a pair.")] = None
    label_column: Annotated[str | None, doc("Column of the labels.")] = None
    label_separator: Annotated[str | None, doc("What separates several labels in a cell, for multi-label data.")] = None
    missing_label: Annotated[
        list[str], doc("A label that means 'none', instead of NA, NaN, NULL and the Hub's -1. Repeatable.")
    ] = []
    max_length: Annotated[Count | None, doc("Tokens kept of a text. The default is 512.")] = None
    max_train_rows: Annotated[Count | None, doc("Train on a stratified sample of this many rows.")] = None
    validation_share: Annotated[Fraction, doc("Share of the rows held out when there is no validation split.")] = 0.1
    token_dropout: Annotated[Fraction | None, doc("Share of the tokens hidden at random in training.")] = None
    weight_average: Annotated[Fraction | None, doc("Share of the run over which the weights are averaged.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.condition is not None and self.condition not in CONDITIONS:
            raise InputError(f"There is no condition {self.condition!r}.{suggestion(self.condition, CONDITIONS)}")
        if self.encoder is not None and self.from_model is None:
            raise InputError("--encoder needs --from, the model to take it from.")


class StudyOptions(Options, kw_only=True, frozen=True):
    """How a study runs."""

    workers: Annotated[Count | None, doc("Runs side by side. The default fills the cores, or is 1 on a GPU.")] = None
    threads: Annotated[Count | None, doc("Threads of a run. The default is 1 for classifiers, all for lm.")] = None
    keep_weights: Annotated[bool, doc("Keep every run's model.")] = False
    trust_remote_code: Annotated[bool, doc("Run code that comes with a model or tokenizer.")] = False
