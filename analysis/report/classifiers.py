"""The sections of `inspect` on classifiers: their layers, budgets and calibration."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ...classification.metrics import classification_metrics, reliability
from ...classification.running import diagnose, is_multi_label
from ...common.messages import log
from ..evaluation import read_truth
from ..options import EvaluateOptions, InspectOptions, PredictOptions
from ..predictions import Predictor
from .evaluation import draw_reliability
from .explanation import colour_by_budget, explained_rows
from .page import Report

EXPLAINED_ROWS = 3


class Calibration(NamedTuple):
    metrics: dict[str, float]
    bins: pd.DataFrame


def add_classifiers(report: Report, names: list[str], texts: list[str], options: InspectOptions) -> None:
    layers = []
    explanations = {}
    calibrations = {}
    for name in names:
        log.info("Inspecting %s.", name)
        source = options.data or pd.DataFrame({"text": texts, "text_pair": texts})
        predictor = Predictor(name, source, None, _predict_options(options))
        explanations[name] = predictor.explain(EXPLAINED_ROWS, with_words=False)
        frame = predictor.table.frame()
        scores, means = diagnose(predictor.model, predictor.encode(frame).examples)
        layers.append(pd.DataFrame({"model": name, "layer": range(len(means.budget)), **means._asdict()}))
        calibration = _calibration(predictor, frame, scores, options) if options.data else None
        if calibration is not None:
            calibrations[name] = calibration

    report.section(
        "Classifier layers",
        "Means over tokens: the budget, the entropy of attention before the gate (1 is uniform), the standard "
        "deviation of the attention scores, and the RMS of each branch before it is normalised.",
    )
    report.table("layers", pd.concat(layers))
    report.section("Budgets", "A darker token has a larger budget. Point at a token for its signals.")
    for name, explanation in explanations.items():
        for caption, tokens in explained_rows(explanation):
            colour_by_budget(report, f"{name}. {caption}", tokens)
    if calibrations:
        _add_calibration(report, calibrations)
    else:
        report.section("Calibration", "This needs data with labels.")


def _predict_options(options: InspectOptions) -> PredictOptions:
    fields = ["trust_remote_code", "revision", "device", "dtype"]
    if options.data:
        fields += ["text_column", "pair_column", "encoding", "quoting", "sheet"]
    return PredictOptions(**{name: getattr(options, name) for name in fields})


def _calibration(
    predictor: Predictor, frame: pd.DataFrame, scores: np.ndarray, options: InspectOptions
) -> Calibration | None:
    truth = read_truth(
        predictor, frame, EvaluateOptions(label_column=options.label_column, label_separator=options.label_separator)
    )
    if truth is None:
        return None
    scores = scores[truth.rows]
    metrics = classification_metrics(scores, truth.targets, is_multi_label(predictor.model.config))
    return Calibration({"rows": len(scores), **metrics}, reliability(scores, truth.targets))


def _add_calibration(report: Report, calibrations: dict[str, Calibration]) -> None:
    report.section("Calibration", "A calibrated model lies on the diagonal.")
    report.table("metrics", pd.DataFrame({"model": name, **found.metrics} for name, found in calibrations.items()))
    bins = {name: found.bins for name, found in calibrations.items()}
    report.table("reliability", pd.concat(bins, names=["model", None]).reset_index(0), show=False)
    draw_reliability(report, bins)
