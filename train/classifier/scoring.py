"""The figures that a classifier's run ends with, and what they mean."""

from pathlib import Path

import numpy as np
from transformers import AutoModelForSequenceClassification

from ...classification.running import diagnose
from ...common.inference import for_inference
from ...common.loading import Model, load_model
from ...errors import option
from ..results import Metrics, RunResults
from .data import LabelledData
from .distillation import teachers_probabilities
from .head import FOLDS, CrossValidation
from .recipe import FEW_ROWS, ClassifierRecipe

MOST_LOSS_IN_DISTILLING = 0.02  # of accuracy, before the run says what to try


def saved_model(saved: Path, data: LabelledData) -> Model:
    return load_model(AutoModelForSequenceClassification, saved).to(data.recipe.device)


def measure(
    data: LabelledData, saved: Path, folds: CrossValidation | None, teacher: Model | None, with_baseline: bool
) -> RunResults:
    """The metrics of the saved model in fp32, which are what `predict` gives whatever precision trained it.

    Without a validation split, those of `folds` take its place.
    """
    # These are slow to import.
    from ...classification.baseline import Baseline, cross_validated
    from ...classification.metrics import accuracy_interval, are_right, classification_metrics

    def metrics(scores: np.ndarray, split: str) -> Metrics:
        truth = data.targets[split]
        return classification_metrics(scores, truth, data.multi_label) | accuracy_interval(are_right(scores, truth))

    model = for_inference(saved_model(saved, data))
    found: dict[str, Metrics] = {"validation": {}, "test": {}}
    held_out = [split for split in found if split in data.splits]
    for split in held_out:
        examples = data.tokenized.examples[split]
        scores, layers = diagnose(model, examples)
        found[split] = metrics(scores, split) | layers.as_metrics()
        if teacher is not None and not data.was_seen(data.splits[split]).any():
            scores = teachers_probabilities(for_inference(teacher), examples, data.names)
            found[split]["teacher_accuracy"] = float(are_right(scores, data.targets[split]).mean())
    if with_baseline and held_out:
        baseline = Baseline(data.texts("train"), data.targets["train"])
        for split in held_out:
            found[split]["baseline_accuracy"] = float(baseline.are_right(data.texts(split), data.targets[split]).mean())
    if "validation" not in held_out and folds is not None:
        found["validation"] = metrics(folds.probabilities, "train") | {"folds": FOLDS}
        baseline_is_right = cross_validated(data.texts("train"), data.targets["train"], folds.folds)
        found["validation"]["baseline_accuracy"] = float(baseline_is_right.mean())
    return RunResults(dict(data.counts), found["validation"], found["test"])


def summary(results: RunResults) -> list[str]:
    lines = []
    for split, metrics in (("Validation", results.validation), ("Test", results.test)):
        if not metrics:
            continue
        line = f"{'Cross-validated' if 'folds' in metrics else split} accuracy is {metrics['accuracy']:.3f}"
        if "accuracy_low" in metrics:  # A run of format 1 has no interval.
            line += f" (95% CI {metrics['accuracy_low']:.3f} to {metrics['accuracy_high']:.3f})"
        line += f", and macro F1 {metrics['macro_f1']:.3f}."
        if "baseline_accuracy" in metrics:
            line += f" TF-IDF with a linear SVM has {metrics['baseline_accuracy']:.3f}."
        if "teacher_accuracy" in metrics:
            line += f" The teacher has {metrics['teacher_accuracy']:.3f}."
        lines.append(line)
        if "folds" in metrics:
            lines.append(
                "That is the head on the frozen encoder, before fine-tuning on all rows. To score the saved model "
                f"itself, pass {option('test')} or {option('validation_share')}."
            )
    return lines


def advice(results: RunResults, recipe: ClassifierRecipe, data: LabelledData) -> str | None:
    """What to try if the model is behind on validation data. Test data must not steer anyone's choices."""
    metrics = results.validation
    accuracy = metrics["accuracy"]
    if accuracy < metrics.get("teacher_accuracy", 0) - MOST_LOSS_IN_DISTILLING:
        return (
            f"The student is well behind its teacher. Give it more texts of the same kind with {option('unlabelled')}."
        )
    if accuracy >= metrics.get("baseline_accuracy", 0):
        return None
    is_clear = metrics["accuracy_high"] < metrics["baseline_accuracy"]
    verdict = "The model loses to TF-IDF." if is_clear else "The model is behind TF-IDF, though within its interval."
    return f"{verdict} {_remedy(results, recipe, data)}"


def _remedy(results: RunResults, recipe: ClassifierRecipe, data: LabelledData) -> str:
    if recipe.starts_from == "teacher":
        return f"Give the student more texts with {option('unlabelled')}, or keep the teacher."
    if recipe.starts_from == "scratch":
        return f"Start from a pretrained encoder: {option('from_model', 'sentence-transformers/all-MiniLM-L6-v2')}."
    if recipe.options.encoder in ("whole", "embeddings"):
        return f"Leave out {option('encoder')}, which keeps the encoder intact."
    if results.training["train_texts_cut_to_max_length"] > len(data.splits["train"]) / 2:
        return f"It reads only {recipe.max_length} tokens, and most texts are longer. TF-IDF reads all of each."
    if "folds" in results.validation:
        return "Fine-tuning may have closed the gap. If not, try an encoder made for this language or field."
    more = "more labelled rows" if len(data.splits["train"]) <= FEW_ROWS else f"more {option('epochs')}"
    return f"Try {more}, or a larger encoder, or one made for this language or field."
