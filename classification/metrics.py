"""A classifier's metrics, as an `evaluate` metric that needs no network."""

from typing import Any

import datasets
import evaluate
import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from ..analysis.options import METRICS

BINS = 15


def _decisions(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The confidence of each decision, and whether it is right. Multi-label data has a decision for each label."""
    if truth.ndim == 1:
        return scores.max(1), scores.argmax(1) == truth
    return np.maximum(scores, 1 - scores).ravel(), ((scores > 0.5) == truth).ravel()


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
        scores, truth = np.array(predictions), np.array(references)
        if truth.ndim == 1:
            predicted, likelihood = scores.argmax(1), scores[np.arange(len(truth)), truth]
            brier = ((scores - np.eye(scores.shape[1])[truth]) ** 2).sum(1)
        else:
            predicted, likelihood, brier = scores > 0.5, np.where(truth, scores, 1 - scores), (scores - truth) ** 2
        bins = reliability(scores, truth)
        return {
            "accuracy": float((predicted == truth).reshape(len(truth), -1).all(1).mean()),
            "macro_f1": float(f1_score(truth, predicted, average="macro", zero_division=0)),
            "log_loss": float(-np.log(likelihood.clip(min=np.finfo(float).eps)).mean()),
            "calibration_error": float(np.average((bins.confidence - bins.accuracy).abs(), weights=bins.decisions)),
            "brier": float(brier.mean()),
        }


def classification_metrics(scores: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    if not np.isfinite(scores).all():
        return dict.fromkeys(METRICS, float("nan"))
    metric = ClassificationMetrics("multi_label" if truth.ndim == 2 else "single_label", keep_in_memory=True, seed=0)
    return metric.compute(predictions=scores.tolist(), references=truth.tolist())
