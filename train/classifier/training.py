"""Training the classifier from a labelled table."""

import statistics
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification, set_seed

from ...common.loading import Model, check_vocabulary
from ...common.messages import log
from ...common.options import takes_keywords
from ...errors import InputError, as_input_error, option
from ...tabular.reader import Source
from ...tabular.texts import Texts
from ..arguments import training_arguments
from ..processes import on_main_process, start_processes
from ..results import Metrics, RunResults
from ..run import run
from ..run_folder import RunFolder
from . import seen
from .conditions import CALIBRATED_BY
from .data import LabelledData
from .distillation import is_ready_teacher, take_embeddings, teacher_options, with_soft_labels
from .models import starting_model
from .options import ClassifierOptions
from .recipe import ClassifierRecipe, asks_for_evaluation, resolve
from .scoring import advice, measure, saved_model, summary
from .trainer import TCATrainer, mean_budgets

ENCODER_TOKENS_AT_ONCE = 1024
KEPT = {  # of the start, as a run says it
    "intact": "Keeping the whole encoder of %s, under the classifier's own layers.",
    "whole": "Keeping all the layers of %s.",
    "embeddings": "Keeping only the embeddings of %s, under new layers.",
    "teacher": "Distilling into a new, small model, which has the tokenizer of %s.",
}


@takes_keywords(ClassifierOptions)
def train_classifier(
    data: Source,
    output: str | Path,
    validation: Source | None = None,
    test: Source | None = None,
    unlabelled: Texts | None = None,
    *,
    options: ClassifierOptions,
) -> Metrics:
    """Train the classifier on a table, a folder of splits or a Hub data set, save it, and return its metrics.

    The same call resumes an interrupted run. `unlabelled` are further texts to distil on.
    """
    recipe = resolve(options)
    start_processes(recipe)
    labelled = LabelledData(data, validation, test, recipe, unlabelled, recipe.may_cross_validate())
    results = fit(labelled, output, recipe, with_baseline=True)
    for line in summary(results):
        log.info("%s", line)
    if remedy := advice(results, recipe, labelled):
        log.warning("%s", remedy)
    return results.flat()


def fit(
    data: LabelledData,
    output: str | Path,
    recipe: ClassifierRecipe,
    budgets: list[float] | None = None,
    with_baseline: bool = False,
) -> RunResults:
    """One run. A fixed gate takes `budgets`, or else first trains the adaptive model that gives them."""
    teacher: Model | None = None

    def make_trainer(folder: RunFolder) -> TCATrainer:
        nonlocal teacher
        if recipe.starts_from == "teacher":
            teacher = _teacher(data, recipe, folder.path / "teacher")
        return _make_trainer(data, recipe, budgets, teacher, folder)

    def measure_saved(trainer: Any, saved: Path) -> RunResults:
        on_main_process(lambda: seen.record(saved, data.texts("train"), data.seen))
        return on_main_process(lambda: measure(data, saved, trainer.cross_validation, teacher, with_baseline))

    return run(output, recipe, data.identity, make_trainer, measure_saved)


def budgets_of(saved: Path, data: LabelledData) -> list[float]:
    """Those that a saved adaptive model gives a fixed gate."""
    examples = data.tokenized.examples
    return mean_budgets(saved_model(saved, data), examples.get("validation", examples["train"]))


def _teacher(data: LabelledData, recipe: ClassifierRecipe, folder: Path) -> Model:
    if recipe.start is not None and is_ready_teacher(recipe, data):
        caveat = "" if len(data.seen) else " If it was trained on rows that are held out here, its figure is too high."
        log.info("%s is the teacher.%s", recipe.start.name, caveat)
        return recipe.start.model(AutoModelForSequenceClassification).to(recipe.device)
    log.info("Training the teacher, in %s.", folder)
    fit(data, folder, resolve(teacher_options(recipe)))
    return saved_model(folder, data)


def _make_trainer(
    data: LabelledData, recipe: ClassifierRecipe, budgets: list[float] | None, teacher: Model | None, folder: RunFolder
) -> TCATrainer:
    if budgets is None and recipe.options.condition in CALIBRATED_BY:
        budgets = _train_adaptive_model(data, recipe.options, folder.path / "adaptive-twin")
    tokenizer, examples = data.tokenized
    if recipe.start is not None:
        log.info(KEPT[recipe.starts_from], recipe.start.name)
    set_seed(recipe.options.seed)
    with as_input_error():
        model = starting_model(data, recipe)
    if budgets is not None:
        model.calibrate(budgets)
    elif model.config.gate == "fixed" and not model.bert.gate.is_set("fixed_budgets"):
        raise InputError(
            f"A fixed gate needs calibrating. Pass {option('condition', 'tca-rms-fixed')}, which does that."
        )
    check_vocabulary(len(tokenizer), model.config.vocab_size)

    train = examples["train"]
    if teacher is not None:
        take_embeddings(model, teacher, data)
        train = with_soft_labels(teacher, data)
    median_length = statistics.median(len(example["input_ids"]) for example in train)
    defaults = recipe.defaults(len(train), data.has_pairs, median_length)
    evaluations = defaults.evaluations
    evaluates = bool(evaluations) or asks_for_evaluation(recipe.arguments)
    validation = sorted(examples.get("validation", []), key=lambda example: len(example["input_ids"]))
    args = training_arguments(
        recipe,
        recipe.schedule(len(train), defaults),
        folder,
        examples=len(train),
        device_batch=_device_batch(recipe, median_length),
        evaluations=evaluations or (6 if evaluates else 1),
        defaults={
            "eval_strategy": "steps" if evaluates else "no",
            "metric_for_best_model": recipe.best_metric if evaluates else None,
            "greater_is_better": recipe.greater_is_better,
            "per_device_eval_batch_size": 64,
            "weight_decay": 0.01,
        },
    )
    unit = "rows" if teacher is None or data.has_pairs else "texts and pieces of texts"
    log.info("Training on %s %s with %d labels.", f"{len(train):,}", unit, len(data.names))
    return TCATrainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=validation if evaluates else None,
        processing_class=tokenizer,
        token_dropout=recipe.token_dropout(median_length, defaults),
        weight_average=recipe.weight_average(defaults),
    )


def _device_batch(recipe: ClassifierRecipe, median_length: float) -> int:
    """The most rows to take at once. On a CPU, an encoder is fastest on what fits into the caches."""
    if recipe.device.type != "cpu":
        return 256
    return int(ENCODER_TOKENS_AT_ONCE // median_length) if recipe.starts_from == "intact" else 64


def _train_adaptive_model(data: LabelledData, fixed: ClassifierOptions, output: Path) -> list[float]:
    log.info("Training the adaptive model, whose mean budgets the fixed gate takes.")
    adaptive = fixed.replace(condition=CALIBRATED_BY[str(fixed.condition)], push_to_hub=None, public=False)
    fit(data, output, resolve(adaptive))
    return on_main_process(lambda: budgets_of(output, data))
