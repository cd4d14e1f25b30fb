import numpy as np
import pytest

from cogformers.classification.metrics import classification_metrics


def test_a_worked_example_with_one_label_a_row():
    metrics = classification_metrics(np.array([[0.9, 0.1]] * 3 + [[0.45, 0.55]]), np.array([0, 0, 1, 1]), False)
    assert metrics == pytest.approx(
        {
            "accuracy": 0.75,
            "macro_f1": (0.8 + 2 / 3) / 2,
            "log_loss": -np.log([0.9, 0.9, 0.1, 0.55]).mean(),
            "calibration_error": 0.75 * (0.9 - 2 / 3) + 0.25 * 0.45,
            "brier": 2 * np.square([0.1, 0.1, 0.9, 0.45]).mean(),
        }
    )


def test_a_worked_example_with_several_labels_a_row():
    metrics = classification_metrics(np.array([[0.9, 0.2], [0.6, 0.7]]), np.array([[1.0, 0], [0, 1]]), True)
    assert metrics["accuracy"] == 0.5
    assert metrics["log_loss"] == pytest.approx(-np.log([0.9, 0.8, 0.4, 0.7]).mean())
    assert metrics["brier"] == pytest.approx(np.square([0.1, 0.2, 0.6, 0.3]).mean())


def test_a_class_may_be_absent_from_the_rows():
    metrics = classification_metrics(np.array([[0.5, 0.3, 0.2]] * 2), np.array([0, 0]), False)
    assert (metrics["log_loss"], metrics["brier"]) == pytest.approx((np.log(2), 0.25 + 0.09 + 0.04))
