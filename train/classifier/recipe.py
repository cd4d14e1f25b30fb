"""The classifier's defaults, and what they and the user's options come to."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import AutoModel

from ...classification.metric_names import GREATER_IS_BETTER
from ...configuration import TCAConfig
from ...errors import InputError, as_input_error, option
from ...modeling_tca_encoder import first_position, is_encoder
from ..recipe import Recipe, Schedule, Start, check_options, settings_identity, training_device, training_dtype
from .conditions import CONDITIONS
from .options import ClassifierOptions

StartsFrom = Literal["scratch", "embeddings", "whole", "intact", "teacher"]

SHAPE = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 512,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
SWITCHES = ("attention_type", "branch_norm", "branch_norm_scope", "gate", "load_weights", "detach_load")
VOCAB_SIZE = 16_384
MAX_LENGTH = 512
MOST_EPOCHS = 30
VALIDATION_SHARE = 0.1
FEW_ROWS = 1000  # Up to here, a tenth of the rows is too few to judge by, and too many to spare.
SHORT_TEXT = 16  # tokens
TUNED_WIDTH = 384  # The rates for an intact encoder are MiniLM's. A wider one gets less, in proportion.
DROPOUT_A_TOKEN = 1 / 250  # A longer text can spare a larger share of its tokens.


@dataclass(frozen=True, kw_only=True)
class Defaults:
    learning_rate: float
    batch_size: int
    epochs: int
    least_steps: int  # A small table gets more epochs, to reach these.
    most_token_dropout: float
    weight_average: float
    evaluations: int = 6  # during the run, which keeps the best


DEFAULTS = {
    "scratch": Defaults(
        learning_rate=5e-4, batch_size=32, epochs=3, least_steps=400, most_token_dropout=0.25, weight_average=0.2
    ),
    "embeddings": Defaults(
        learning_rate=3e-4, batch_size=64, epochs=3, least_steps=400, most_token_dropout=0.25, weight_average=0.0
    ),
    "whole": Defaults(
        learning_rate=1e-4, batch_size=64, epochs=2, least_steps=150, most_token_dropout=0.0, weight_average=0.0
    ),
    "intact": Defaults(
        learning_rate=1e-4,
        batch_size=32,
        epochs=2,
        least_steps=0,
        most_token_dropout=0.0,
        weight_average=0.0,
        evaluations=2,
    ),
    "teacher": Defaults(
        learning_rate=1.5e-4,
        batch_size=128,
        epochs=3,
        least_steps=1000,
        most_token_dropout=0.25,
        weight_average=0.0,
        evaluations=0,
    ),
}
INTACT_WITH_FEW_ROWS = Defaults(
    learning_rate=5e-5,
    batch_size=16,
    epochs=3,
    least_steps=0,
    most_token_dropout=0.0,
    weight_average=0.0,
    evaluations=0,
)
INTACT_WITH_FEW_SHORT_ROWS = replace(INTACT_WITH_FEW_ROWS, epochs=6)  # Their epochs are cheap.


@dataclass(frozen=True)
class ClassifierRecipe(Recipe):
    options: ClassifierOptions
    starts_from: StartsFrom
    model_fields: dict[str, Any]  # of the config, over its defaults or over those of the start
    max_length: int
    best_metric: str  # which chooses among the evaluated weights
    greater_is_better: bool

    def defaults(self, rows: int, has_pairs: bool, median_length: float) -> Defaults:
        if self.starts_from == "teacher" and has_pairs:  # Only the layers can compare two texts.
            return DEFAULTS["scratch"]
        if self.start is None or self.starts_from != "intact":
            return DEFAULTS[self.starts_from]
        defaults = DEFAULTS["intact"]
        if rows <= FEW_ROWS:
            defaults = INTACT_WITH_FEW_SHORT_ROWS if median_length <= SHORT_TEXT else INTACT_WITH_FEW_ROWS
        share = min(1, TUNED_WIDTH / self.start.config.hidden_size)
        return replace(defaults, learning_rate=defaults.learning_rate * share)

    def start_has_labels(self, names: list[str]) -> bool:
        """Whether the run starts from a cogformers classifier for this very task."""
        config = self.start.config if self.start else None
        return isinstance(config, TCAConfig) and sorted(config.id2label.values()) == sorted(names)

    def may_cross_validate(self) -> bool:
        """Only a new head on an intact encoder can be cross-validated for next to nothing."""
        is_new = self.start is not None and self.start.config.model_type != TCAConfig.model_type
        needs_validation = self.options.validation_share is not None or asks_for_evaluation(self.arguments)
        return is_new and self.starts_from == "intact" and not needs_validation

    def schedule(self, rows: int, defaults: Defaults) -> Schedule:
        batch_size = self.options.batch_size or defaults.batch_size
        enough_epochs = math.ceil(defaults.least_steps / math.ceil(rows / batch_size))
        return Schedule(
            batch_size=batch_size,
            learning_rate=self.options.learning_rate or defaults.learning_rate,
            epochs=self.options.epochs or max(defaults.epochs, min(enough_epochs, MOST_EPOCHS)),
            max_steps=self.options.max_steps or 0,
        )

    def unsaid(self) -> dict[str, Any]:
        return super().unsaid() | ({"encoder": format_1_encoder(self.options)} if "encoder" in self.identity else {})

    def token_dropout(self, median_length: float, defaults: Defaults) -> float:
        if self.options.token_dropout is not None:
            return self.options.token_dropout
        return min(defaults.most_token_dropout, median_length * DROPOUT_A_TOKEN)

    def weight_average(self, defaults: Defaults) -> float:
        return defaults.weight_average if self.options.weight_average is None else self.options.weight_average


def resolve(options: ClassifierOptions) -> ClassifierRecipe:
    check_options(options, TCAConfig)
    start = Start.of(options)
    if start is not None:
        start.variant.refuse([*start.variant.memory_settings(), "window"], "to a classifier")
    model_fields = switches(options.condition) | options.config
    if start is None or options.distil:
        model_fields = SHAPE | model_fields
        with as_input_error():
            TCAConfig(**model_fields)
    starts_from = _starts_from(start, options)

    positions = options.config.get("max_position_embeddings", math.inf) if start is None else _positions(start)
    max_length = options.max_length or min(MAX_LENGTH, positions)
    if not 4 <= max_length <= positions:
        raise InputError(
            f"{option('max_length')} must be at least 4, and no more than the model's positions ({positions})."
        )

    directions = GREATER_IS_BETTER | {"loss": False}
    best_metric = str(options.arguments.get("metric_for_best_model", "accuracy")).removeprefix("eval_")
    if best_metric not in directions:
        raise InputError(f"metric_for_best_model must be one of {', '.join(directions)}.")

    device = training_device(options)
    identity = settings_identity(options)
    if options.validation_share == VALIDATION_SHARE:  # The data's hash shows it, and format 1 left it unsaid.
        del identity["validation_share"]
    if start is not None and start.config.model_type != TCAConfig.model_type:
        identity["encoder"] = options.encoder or "intact"
    return ClassifierRecipe(
        options=options,
        start=start,
        device=device,
        dtype=training_dtype(options, device),
        arguments=options.arguments,
        identity=identity,
        starts_from=starts_from,
        model_fields=model_fields,
        max_length=max_length,
        best_metric=best_metric,
        greater_is_better=directions[best_metric],
    )


def switches(condition: str | None) -> dict[str, Any]:
    """A condition sets every switch, so that none is left over from a checkpoint."""
    if condition is None:
        return {}
    return {name: getattr(TCAConfig, name) for name in SWITCHES} | CONDITIONS[condition]


def asks_for_evaluation(arguments: dict[str, Any]) -> bool:
    names = ("eval_strategy", "eval_steps", "eval_on_start", "metric_for_best_model", "load_best_model_at_end")
    return any(arguments.get(name) not in (None, False, "no") for name in names)


def format_1_encoder(options: ClassifierOptions) -> str:
    """What a run of format 1 took of a BERT, if it did not say."""
    fields = switches(options.condition) | options.config
    is_plain = fields.get("attention_type") == "self" and fields.get("branch_norm") == "none"
    return "whole" if is_plain else "embeddings"


def _positions(start: Start) -> int:
    if start.config.model_type == TCAConfig.model_type:
        return start.config.max_position_embeddings
    if not hasattr(start.config, "max_position_embeddings"):
        raise InputError(f"{start.name} cannot be used: its family, {start.config.model_type}, states no longest text.")
    with torch.device("meta"):
        return start.config.max_position_embeddings - first_position(AutoModel.from_config(start.config))


def _starts_from(start: Start | None, options: ClassifierOptions) -> StartsFrom:
    if start is None:
        options.refuse(["encoder", "distil"], f"without {option('from_model')}")
        return "scratch"
    kind = start.config.model_type
    if kind == TCAConfig.model_type:
        options.refuse(["encoder"], "to a cogformers classifier, which is taken whole")
        if options.distil:
            return "teacher"
        return "whole" if start.config.pretrained_encoder is None else "intact"
    if not is_encoder(start.config):
        takes = "an encoder, such as BERT or RoBERTa, or a cogformers classifier"
        raise InputError(f"{option('from_model')} takes {takes}, and {start.name} is a {kind}.")
    if options.encoder in ("whole", "embeddings") and kind != "bert":
        raise InputError(f"{option('encoder', options.encoder)} needs a BERT, and {start.name} is a {kind}.")
    return "teacher" if options.distil else options.encoder or "intact"
