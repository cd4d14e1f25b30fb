"""How good a classifier is on a labelled table, and where it goes wrong."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix, precision_recall_fscore_support

from ..classification.labels import MISSING_LABELS, LabelReading, Labels, label_key, label_targets, read_labels
from ..classification.metrics import accuracy_interval, are_right, classification_metrics, macro_scores, reliability
from ..classification.running import classify, is_multi_label
from ..common.allocator import reusing_memory
from ..common.loading import Model, Name, Tokenizer
from ..common.messages import log, progress
from ..common.options import takes_keywords
from ..errors import InputError, option
from ..tabular.reader import Source
from .options import EvaluateOptions
from .predictions import Predictor

ALL = "(all)"
ROWS_AT_ONCE = 1024


@dataclass
class Evaluation:
    results: pd.DataFrame  # a row for all classes, with macro averages, and then one for each
    metrics: dict[str, float]
    confusion: pd.DataFrame
    calibration: pd.DataFrame
    errors: pd.DataFrame  # the most confident first
    multi_label: bool


@dataclass
class Truth:
    rows: np.ndarray  # the places of the rows that have a label
    targets: np.ndarray


@takes_keywords(EvaluateOptions)
@reusing_memory()
def evaluate(
    model: Name | Model, data: Source, tokenizer: Name | Tokenizer | None = None, *, options: EvaluateOptions
) -> Evaluation:
    """A classifier's scores on a labelled table, with its confusions, its calibration and its errors."""
    options.check_formats([data])
    predictor = Predictor(model, data, tokenizer, options)
    frame = predictor.table.frame()
    truth = read_truth(predictor, frame, options)
    if truth is None:
        remedy = f"If it has a column of them, name it with {option('label_column')}."
        raise InputError(f"{predictor.table.name} has no labels to evaluate against. {remedy}")
    if len(truth.rows) < len(frame):
        log.warning("Rows left out for having no label: %s.", f"{len(frame) - len(truth.rows):,}")
    texts = frame.iloc[truth.rows][predictor.columns]
    scores = _scores(predictor, texts)

    multi_label = is_multi_label(predictor.model.config)
    targets = truth.targets.astype(int)
    predicted = (scores > 0.5).astype(int) if multi_label else scores.argmax(1)
    metrics = {
        "rows": len(targets),
        **classification_metrics(scores, targets, multi_label),
        **accuracy_interval(are_right(scores, targets)),
    }
    return Evaluation(
        results=_results(predictor.labels, targets, predicted, metrics),
        metrics=metrics,
        confusion=_confusion(predictor.labels, targets, predicted),
        calibration=reliability(scores, targets),
        errors=_errors(predictor, texts, truth, scores),
        multi_label=multi_label,
    )


def read_truth(predictor: Predictor, frame: pd.DataFrame, options: EvaluateOptions) -> Truth | None:
    """A table's labels as the model numbers them, or None if it has none."""
    table = predictor.table
    reading = read_labels(table, frame, predictor.columns, options.label_column, options.label_separator)
    if reading is None:
        return None
    _check_columns(predictor, reading, options)
    multi_label = is_multi_label(predictor.model.config)
    names = list(predictor.labels)
    spellings = {name for labels in reading.rows for name in labels or ()}
    if names == [f"LABEL_{index}" for index in range(len(names))] and spellings.isdisjoint(names):
        names = [name.removeprefix("LABEL_") for name in names]  # A model that has no names has only ids.
    known = set(map(label_key, names))

    def is_labelled(labels: Labels) -> bool:
        if not labels:
            return multi_label
        if options.missing_label:
            return labels[0] not in options.missing_label
        return label_key(labels[0]) in known or labels[0].casefold() not in (*MISSING_LABELS, "-1")

    rows = {index: labels for index, labels in enumerate(reading.rows) if labels is not None and is_labelled(labels)}
    if not rows:
        return None
    if not multi_label and any(len(labels) > 1 for labels in rows.values()):
        raise InputError(f"{table.name} has rows with several labels, and the model gives one a row.")
    if unknown := sorted({name for labels in rows.values() for name in labels if label_key(name) not in known}):
        may_be_several = multi_label and not options.label_separator
        remedy = f"If a cell holds several, pass {option('label_separator')}." if may_be_several else ""
        raise InputError(
            f"{table.name} has the labels {unknown[:10]}, and the model's are {names[:20]}. {remedy}".strip()
        )
    log.info("The true labels are in: %s.", reading.source)
    return Truth(np.array(list(rows)), label_targets(rows.values(), names, multi_label, table.name))


def _check_columns(predictor: Predictor, reading: LabelReading, options: EvaluateOptions) -> None:
    table = predictor.table
    if options.label_column is None and reading.source == "label" and {"input_label", "score"} <= set(table.columns):
        remedy = option("label_column", "input_label")
        raise InputError(f"In {table.name}, `label` looks like a prediction. Name the true labels, as in {remedy}.")
    given = set(map(label_key, reading.flag_columns))
    lacking = [name for name in predictor.labels if label_key(name) not in given]
    if reading.flag_columns and lacking:
        raise InputError(f"{table.name} has a column for each label, but none of 0 and 1 for {lacking[0]!r}.")


def _scores(predictor: Predictor, texts: pd.DataFrame) -> np.ndarray:
    parts = []
    truncated = 0
    with progress(len(texts), "row") as bar:
        for start in range(0, len(texts), ROWS_AT_ONCE):
            encoded = predictor.encode(texts.iloc[start : start + ROWS_AT_ONCE])
            truncated += encoded.truncated
            parts.append(classify(predictor.model, encoded.examples))
            bar.update(len(encoded.examples))
    predictor.warn_of_truncation(truncated)
    scores = np.concatenate(parts)
    if not np.isfinite(scores).all():
        raise InputError("The model's probabilities are not finite. In half precision, try float32.")
    return scores


def _results(names: np.ndarray, targets: np.ndarray, predicted: np.ndarray, metrics: dict[str, float]) -> pd.DataFrame:
    """A score that is undefined, as the precision of a class that is never predicted, is left empty."""
    precision, recall, f1, rows = precision_recall_fscore_support(
        targets, predicted, labels=np.arange(len(names)), zero_division=np.nan
    )
    classes = pd.DataFrame(
        {"label": names, "rows": rows.astype(int), "precision": precision, "recall": recall, "f1": f1}
    )
    overall = {
        "label": ALL,
        "rows": len(targets),
        **macro_scores(targets, predicted),
        "accuracy": metrics["accuracy"],
        "low": metrics["accuracy_low"],
        "high": metrics["accuracy_high"],
    }
    return pd.concat([pd.DataFrame([overall]), classes], ignore_index=True)


def _confusion(names: np.ndarray, targets: np.ndarray, predicted: np.ndarray) -> pd.DataFrame:
    """A row for each true label, and a column for each predicted one. For multi-label, each label's four outcomes."""
    if targets.ndim == 2:
        outcomes = ["true_negatives", "false_positives", "false_negatives", "true_positives"]
        table = pd.DataFrame(multilabel_confusion_matrix(targets, predicted).reshape(-1, 4), columns=outcomes)
    else:
        counts = confusion_matrix(targets, predicted, labels=np.arange(len(names)))
        table = pd.DataFrame(counts, columns=[f"predicted_{name}" for name in names])
    table.insert(0, "label", names)
    return table


def _errors(predictor: Predictor, texts: pd.DataFrame, truth: Truth, scores: np.ndarray) -> pd.DataFrame:
    """`score` is the probability of the wrong label or, for multi-label, of the surest wrong decision."""
    decided = predictor.decide(scores)
    if truth.targets.ndim == 2:
        labels = predictor.decide(truth.targets)["label"]
        confidence = np.abs(scores - truth.targets).max(1)
    else:
        labels = predictor.labels[truth.targets]
        confidence = decided["score"]
    table = pd.DataFrame({"row": truth.rows + 1, "label": labels, "predicted": decided["label"], "score": confidence})
    for role, column in zip(("text", "pair"), texts, strict=False):
        table[role] = texts[column].to_numpy()
    wrong = table[~are_right(scores, truth.targets)]
    return wrong.sort_values("score", ascending=False, kind="stable", ignore_index=True)
