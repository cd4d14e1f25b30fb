"""Training the classifier from a labelled table."""

import math
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from torch import nn
from transformers import AutoModelForSequenceClassification, set_seed

from ...analysis.options import METRICS
from ...classification.running import classify, mean_budgets
from ...common.inference import inference_twin
from ...common.loading import check_vocabulary, load_model
from ...common.messages import log
from ...configuration import TCAConfig
from ...errors import InputError, as_input_error
from ...modeling_tca import TCAForSequenceClassification
from ...tabular.reader import Source
from ..options import ADAPTIVE_TWINS, CLASSIFIER_SHAPE, CONDITIONS, RECIPES, ClassifierOptions
from ..processes import on_main_process, start_processes
from ..run import check_names, run, source_config, training_arguments, training_device
from ..run_folder import RunFolder
from .data import LabelledData
from .trainer import TCATrainer

_GREATER_IS_BETTER = METRICS | {"loss": False}
_SWITCHES = ("attention_type", "branch_norm", "branch_norm_scope", "gate", "load_weights", "detach_load")


def train_classifier(
    data: Source, output: str | Path, validation: Source | None = None, test: Source | None = None, **options: Any
) -> dict[str, float]:
    """Train the classifier on a table, a folder of splits or a Hub data set, save it, and return its metrics.

    The keywords are the fields of `ClassifierOptions`. The same call resumes an interrupted run.
    """
    settings = check(ClassifierOptions.parse(options))
    start_processes(settings)
    return fit(LabelledData(data, validation, test, settings), output, settings)


def check(options: ClassifierOptions) -> ClassifierOptions:
    """Refuse settings that cannot work, before any data is read."""
    check_names(options, TCAConfig)
    if str(options.arguments.get("metric_for_best_model", "loss")).removeprefix("eval_") not in _GREATER_IS_BETTER:
        raise InputError(f"metric_for_best_model must be one of {', '.join(_GREATER_IS_BETTER)}.")
    if options.from_model is None:
        with as_input_error():
            TCAConfig(**CLASSIFIER_SHAPE | _switches(options))
    elif options.tokenizer or options.vocab_size:
        raise InputError("--from decides the tokenizer. Leave out --tokenizer and --vocab-size.")
    elif (kind := source_config(options).model_type) not in ("bert", "tca"):
        raise InputError(f"--from takes a BERT or a cogformers classifier, and {options.from_model} is a {kind}.")
    elif kind == "tca":
        options.refuse(["encoder"], "to a cogformers classifier, which is taken whole")
    return options


def switches(condition: str, config: dict[str, Any]) -> dict[str, Any]:
    """The config's fields under a condition. The user's own have the last word."""
    return {name: getattr(TCAConfig, name) for name in _SWITCHES} | CONDITIONS[condition] | config


def _switches(options: ClassifierOptions) -> dict[str, Any]:
    return options.config if options.condition is None else switches(options.condition, options.config)


def fit(
    data: LabelledData, output: str | Path, options: ClassifierOptions, budgets: list[float] | None = None
) -> dict[str, float]:
    """One run. A fixed gate takes `budgets`, or else trains its adaptive twin first."""
    make_trainer = partial(_make_trainer, data, options, budgets)
    return run(
        output, options, data.identity, make_trainer, lambda _, saved: on_main_process(partial(_measure, data, saved))
    )


def _measure(data: LabelledData, saved: Path) -> dict[str, float]:
    """The metrics of the saved model in fp32, which are what `predict` gives whatever precision trained it."""
    from ...classification.metrics import classification_metrics

    model = inference_twin(load_model(AutoModelForSequenceClassification, saved).to(training_device(data.options)))
    results: dict[str, float] = dict(data.counts)
    for split, prefix in (("validation", "eval"), ("test", "test")):
        if split in data.splits:
            scores, diagnostics = classify(model, data.tokenized[1][split], diagnose=True)
            metrics = classification_metrics(scores, data.targets[split]) | diagnostics
            results |= {f"{prefix}_{name}": value for name, value in metrics.items()}
    return results


def _make_trainer(
    data: LabelledData, options: ClassifierOptions, budgets: list[float] | None, folder: RunFolder
) -> TCATrainer:
    if budgets is None and options.condition in ADAPTIVE_TWINS:
        log.info("Training the adaptive twin, whose mean budgets the fixed gate takes.")
        twin = msgspec.structs.replace(
            options, condition=ADAPTIVE_TWINS[options.condition], push_to_hub=None, public=False
        )
        budgets = mean_budgets(fit(data, folder.path / "adaptive-twin", twin), "eval_")
    tokenizer, examples = data.tokenized
    set_seed(options.seed)
    with as_input_error():
        model, start = _make_model(data, options)
    if budgets is not None:
        model.calibrate(budgets)
    elif model.config.gate == "fixed" and not model.bert.gate.is_set("fixed_budgets"):
        raise InputError("A fixed gate needs calibrating. Pass --condition tca-rms-fixed, which does that.")
    check_vocabulary(model, tokenizer)

    recipe, train = RECIPES[start], examples["train"]
    batch_size = options.batch_size or recipe["batch_size"]
    epochs = max(recipe["epochs"], min(math.ceil(recipe["least_steps"] / math.ceil(len(train) / batch_size)), 30))
    filled = {"learning_rate": options.learning_rate or recipe["learning_rate"], "epochs": options.epochs or epochs}
    options = msgspec.structs.replace(options, batch_size=batch_size, **filled)
    metric = options.arguments.get("metric_for_best_model", "accuracy").removeprefix("eval_")
    defaults = {
        "metric_for_best_model": metric,
        "greater_is_better": _GREATER_IS_BETTER[metric],
        "per_device_eval_batch_size": 64,
        "weight_decay": 0.01,
    }
    args = training_arguments(
        folder, options, len(train), 64 if training_device(options).type == "cpu" else 256, 6, defaults
    )
    log.info("Training on %s rows with %d labels.", f"{len(train):,}", len(data.names))
    validation = sorted(examples["validation"], key=lambda example: len(example["input_ids"]))
    dropout = options.token_dropout
    if dropout is None:  # a longer text can spare more
        dropout = min(recipe["token_dropout"], statistics.median(len(row["input_ids"]) for row in train) / 250)
    average = recipe["weight_average"] if options.weight_average is None else options.weight_average
    return TCATrainer(model, args, None, train, validation, tokenizer, token_dropout=dropout, weight_average=average)


def _make_model(data: LabelledData, options: ClassifierOptions) -> tuple[Any, str]:
    """The model, and what it starts from: `scratch`, `embeddings` or `whole`."""
    tokenizer, source = data.tokenized[0], options.from_model
    fields: dict[str, Any] = _switches(options) | {
        "id2label": dict(enumerate(data.names)),
        "label2id": {name: index for index, name in enumerate(data.names)},
        "problem_type": "multi_label_classification" if data.multi_label else "single_label_classification",
        "text_pairs": "pair" in data.splits["train"],
    }
    if source is None:
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": tokenizer.model_max_length}
        config = TCAConfig(**CLASSIFIER_SHAPE | sizes | {"pad_token_id": tokenizer.pad_token_id} | fields)
        model = TCAForSequenceClassification(config)
        # A rare word keeps most of its random start, which acts as noise. Starting small lets what it learns prevail.
        for table in model.bert.embeddings.children():
            if isinstance(table, nn.Embedding):
                table.weight.detach().mul_(0.1)
        return model, "scratch"
    before = source_config(options)
    fields["revision"] = options.revision
    if before.model_type == "bert":
        whole = options.encoder == "whole" if options.encoder else TCAConfig(**_switches(options)).is_bert_attention
        return TCAForSequenceClassification.from_encoder(
            source, not whole, **fields
        ), "whole" if whole else "embeddings"
    model = load_model(AutoModelForSequenceClassification, source, ignore_mismatched_sizes=True, **fields)
    if before.id2label != model.config.id2label:  # the old head answers another question
        model.reset_head()
    return model, "whole"
