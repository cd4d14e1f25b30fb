"""A classifier's metrics, as an `evaluate` metric that needs no network."""

from typing import Any

import datasets
import evaluate
import numpy as np
import pandas as pd
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, brier_score_loss, log_loss, precision_recall_fscore_support

from .metric_names import GREATER_IS_BETTER

BINS = 15


def _decisions(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The confidence of each decision, and whether it is right. Rows of 0 and 1 have a decision for each label."""
    if truth.ndim == 1:
        return scores.max(1), scores.argmax(1) == truth
    return np.maximum(scores, 1 - scores).ravel(), ((scores > 0.5) == truth).ravel()


def are_right(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each row, whether all its labels are found."""
    _, is_right = _decisions(scores, truth)
    return np.asarray(is_right.reshape(len(truth), -1).all(1))


def accuracy_interval(is_right: np.ndarray) -> dict[str, float]:
    """Wilson's, at 95%. It is over rows, and leaves out how runs differ between seeds."""
    interval = binomtest(int(is_right.sum()), len(is_right)).proportion_ci(method="wilson")
    return {"accuracy_low": float(interval.low), "accuracy_high": float(interval.high)}


def macro_scores(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Means over the labels that are present or predicted. An undefined score counts as 0."""
    labels = np.flatnonzero(truth.any(0) | predicted.any(0)) if truth.ndim == 2 else None
    scores = precision_recall_fscore_support(truth, predicted, labels=labels, average="macro", zero_division=0)
    return {name: float(score) for name, score in zip(("precision", "recall", "f1"), scores, strict=False)}


def reliability(scores: np.ndarray, truth: np.ndarray) -> pd.DataFrame:
    """The mean confidence, the accuracy and the number of decisions in each of 15 equal bins of confidence."""
    confidence, right = _decisions(scores, truth)
    bins = pd.DataFrame({"confidence": confidence, "accuracy": right}).groupby(np.ceil(confidence * BINS))
    return bins.mean().assign(decisions=bins.size()).reset_index(drop=True)


class ClassificationMetrics(evaluate.Metric):
    """Accuracy, macro F1, log loss, expected calibration error and Brier score.

    Predictions are probabilities. References are class indices or, for multi-label data, rows of 0 and 1.
    """

    def _info(self) -> Any:
        vector = datasets.List(datasets.Value("float64"))
        references = vector if self.config_name == "multi_label" else datasets.Value("int64")
        features = datasets.Features({"predictions": vector, "references": references})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        scores = np.array(predictions)
        truth = np.array(references, int)
        if self.config_name == "multi_label":  # Each label of each row is a decision between two classes.
            predicted = (scores > 0.5).astype(int)
            loss = log_loss(truth.ravel(), scores.ravel(), labels=[0, 1])
            brier = brier_score_loss(truth.ravel(), scores.ravel(), pos_label=1)
        else:
            classes = np.arange(scores.shape[1])
            predicted = scores.argmax(1)
            loss = log_loss(truth, scores, labels=classes)
            brier = brier_score_loss(truth, scores, labels=classes, scale_by_half=False)
        bins = reliability(scores, truth)
        return {
            "accuracy": float(accuracy_score(truth, predicted)),
            "macro_f1": macro_scores(truth, predicted)["f1"],
            "log_loss": float(loss),
            "calibration_error": float(np.average((bins.confidence - bins.accuracy).abs(), weights=bins.decisions)),
            "brier": float(brier),
        }


def classification_metrics(scores: np.ndarray, truth: np.ndarray, multi_label: bool) -> dict[str, float]:
    if not np.isfinite(scores).all():
        return dict.fromkeys(GREATER_IS_BETTER, float("nan"))
    metric = ClassificationMetrics("multi_label" if multi_label else "single_label", keep_in_memory=True, seed=0)
    return metric.compute(predictions=scores.tolist(), references=truth.tolist())
