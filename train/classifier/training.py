"""Training the classifier from a labelled table."""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoModelForSequenceClassification, set_seed

from ...classification.running import diagnose
from ...common.inference import for_inference
from ...common.loading import Model, Tokenizer, check_vocabulary, load_model
from ...common.messages import log
from ...common.options import takes_keywords
from ...configuration import TCAConfig
from ...errors import InputError, as_input_error, option
from ...modeling_tca import TCAForSequenceClassification
from ...tabular.reader import Source
from ..arguments import training_arguments
from ..processes import on_main_process, start_processes
from ..results import Metrics, RunResults
from ..run import run
from ..run_folder import RunFolder
from .conditions import CALIBRATED_BY
from .data import LabelledData
from .options import ClassifierOptions
from .recipe import ClassifierRecipe, resolve
from .trainer import TCATrainer, mean_budgets

# A rare word keeps most of its random start, which acts as noise. Starting small lets what it learns prevail.
EMBEDDING_SCALE = 0.1


@takes_keywords(ClassifierOptions)
def train_classifier(
    data: Source,
    output: str | Path,
    validation: Source | None = None,
    test: Source | None = None,
    *,
    options: ClassifierOptions,
) -> Metrics:
    """Train the classifier on a table, a folder of splits or a Hub data set, save it, and return its metrics.

    The same call resumes an interrupted run.
    """
    recipe = resolve(options)
    start_processes(recipe)
    results = fit(LabelledData(data, validation, test, recipe), output, recipe)
    for split, metrics in (("Validation", results.validation), ("Test", results.test)):
        if metrics:
            log.info("%s accuracy is %.3f, and macro F1 %.3f.", split, metrics["accuracy"], metrics["macro_f1"])
    return results.flat()


def fit(
    data: LabelledData, output: str | Path, recipe: ClassifierRecipe, budgets: list[float] | None = None
) -> RunResults:
    """One run. A fixed gate takes `budgets`, or else first trains the adaptive model that gives them."""

    def measure(trainer: Any, saved: Path) -> RunResults:
        return on_main_process(lambda: _measure(data, saved))

    return run(output, recipe, data.identity, partial(_make_trainer, data, recipe, budgets), measure)


def budgets_of(saved: Path, data: LabelledData) -> list[float]:
    """Those that a saved adaptive model gives a fixed gate."""
    return mean_budgets(_load(saved, data), data.tokenized.examples["validation"])


def _load(saved: Path, data: LabelledData) -> Model:
    return load_model(AutoModelForSequenceClassification, saved).to(data.recipe.device)


def _measure(data: LabelledData, saved: Path) -> RunResults:
    """The metrics of the saved model in fp32, which are what `predict` gives whatever precision trained it."""
    from ...classification.metrics import classification_metrics  # slow to import

    model = for_inference(_load(saved, data))

    def metrics(split: str) -> Metrics:
        scores, layers = diagnose(model, data.tokenized.examples[split])
        return classification_metrics(scores, data.targets[split], data.multi_label) | layers.as_metrics()

    return RunResults(dict(data.counts), metrics("validation"), metrics("test") if "test" in data.splits else {})


def _make_trainer(
    data: LabelledData, recipe: ClassifierRecipe, budgets: list[float] | None, folder: RunFolder
) -> TCATrainer:
    if budgets is None and recipe.options.condition in CALIBRATED_BY:
        budgets = _train_adaptive_model(data, recipe.options, folder.path / "adaptive-twin")
    tokenizer, examples = data.tokenized
    set_seed(recipe.options.seed)
    with as_input_error():
        model = _make_model(data, recipe, tokenizer)
    if budgets is not None:
        model.calibrate(budgets)
    elif model.config.gate == "fixed" and not model.bert.gate.is_set("fixed_budgets"):
        raise InputError(
            f"A fixed gate needs calibrating. Pass {option('condition', 'tca-rms-fixed')}, which does that."
        )
    check_vocabulary(len(tokenizer), model.config.vocab_size)

    train = examples["train"]
    args = training_arguments(
        recipe,
        recipe.schedule(len(train)),
        folder,
        examples=len(train),
        device_batch=64 if recipe.device.type == "cpu" else 256,
        evaluations=6,
        defaults={
            "metric_for_best_model": recipe.best_metric,
            "greater_is_better": recipe.greater_is_better,
            "per_device_eval_batch_size": 64,
            "weight_decay": 0.01,
        },
    )
    log.info("Training on %s rows with %d labels.", f"{len(train):,}", len(data.names))
    return TCATrainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=sorted(examples["validation"], key=lambda example: len(example["input_ids"])),
        processing_class=tokenizer,
        token_dropout=recipe.token_dropout(statistics.median(len(example["input_ids"]) for example in train)),
        weight_average=recipe.weight_average,
    )


def _train_adaptive_model(data: LabelledData, fixed: ClassifierOptions, output: Path) -> list[float]:
    log.info("Training the adaptive model, whose mean budgets the fixed gate takes.")
    adaptive = fixed.replace(condition=CALIBRATED_BY[str(fixed.condition)], push_to_hub=None, public=False)
    fit(data, output, resolve(adaptive))
    return on_main_process(lambda: budgets_of(output, data))


def _make_model(data: LabelledData, recipe: ClassifierRecipe, tokenizer: Tokenizer) -> Model:
    fields = recipe.model_fields | {
        "id2label": dict(enumerate(data.names)),
        "label2id": {name: index for index, name in enumerate(data.names)},
        "problem_type": "multi_label_classification" if data.multi_label else "single_label_classification",
        "text_pairs": "pair" in data.splits["train"],
    }
    start = recipe.start
    if start is None:
        sizes = {
            "vocab_size": len(tokenizer),
            "max_position_embeddings": recipe.max_length,
            "pad_token_id": tokenizer.pad_token_id,
        }
        model = TCAForSequenceClassification(TCAConfig(**sizes | fields))
        for table in model.bert.embeddings.children():
            if isinstance(table, nn.Embedding):
                table.weight.detach().mul_(EMBEDDING_SCALE)
        return model
    if start.config.model_type == "bert":
        embeddings_only = recipe.starts_from == "embeddings"
        return TCAForSequenceClassification.from_encoder(start.name, embeddings_only, revision=start.revision, **fields)
    model = start.model(AutoModelForSequenceClassification, ignore_mismatched_sizes=True, **fields)
    if start.config.id2label != model.config.id2label:  # The old head answers another question.
        model.reset_head()
    return model
