"""The report of `cogformers inspect`."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...classification.examples import LABEL_COLUMNS
from ...classification.labels import MISSING_LABELS, label_targets, read_labels
from ...classification.running import DIAGNOSTICS, classify, is_multi_label
from ...common.files import check_output, require_file
from ...common.loading import load_config
from ...common.messages import log
from ...errors import InputError
from ...tabular.cells import cells_as_text
from ...tabular.reader import Table, read_texts
from ..lm.geometry import attention_by_distance, geometry, prediction_vectors
from ..lm.surprisal_tables import load_scorer, with_one_window
from ..options import LANGUAGE_MODEL_OPTIONS, InspectOptions, PredictOptions
from ..predictions import Predictor, colour_by_budget, explained_rows
from .page import Report

SAMPLE = (
    "The keys that the old man had left on the table in the kitchen were gone by the morning, and nobody in the house "
    "could say who had taken them. His daughter, who had come home late and gone straight to bed, thought that she had "
    "heard the door. The horse raced past the barn fell."
)
PROMPT_COLUMNS = ("prompt", "text", "np_text", "sentence")
TITLE = "Model inspection"
FILES = (  # beside the page, as .tsv or .png
    *("decay", "precision", "attention", "locality", "surprisal", "geometry", "pca", "method"),
    *("layers", "metrics", "reliability"),
)
MAX_TEXTS, MAX_COLOURED_WORDS = 1000, 300


def inspect_models(models: str | Path | Sequence[str | Path], output: str | Path, **options: Any) -> Path:
    """Write `report.html`, with its tables and figures, for language models and classifiers. Return its path.

    The keywords are the fields of `InspectOptions`.
    """
    settings, report = InspectOptions.parse(options), Report(TITLE)
    _check_folder(Path(output))
    names = list(dict.fromkeys(map(str, [models] if isinstance(models, str | Path) else models)))
    texts = list(islice(read_texts(require_file(settings.text), settings), MAX_TEXTS)) if settings.text else [SAMPLE]
    if not texts:
        raise InputError(f"{settings.text} holds no text.")
    configs = {name: load_config(name, settings.trust_remote_code, settings.revision) for name in names}
    classifiers = [name for name in names if configs[name].model_type == "tca"]
    language_models = [name for name in names if name not in classifiers]
    _refuse_idle_options(settings, bool(language_models), bool(classifiers))
    log.info("Reading %s. It starts: %r.", settings.text or "the built-in passage", " ".join(texts[0].split()[:8]))
    if language_models:
        _language_models(report, language_models, texts, with_one_window(language_models, settings))
    if classifiers:
        _classifiers(report, classifiers, texts, settings)
    return report.save(Path(output), [settings.text, settings.prompts, settings.data])


def _refuse_idle_options(options: InspectOptions, has_language_models: bool, has_classifiers: bool) -> None:
    options.check_formats([options.text, options.prompts, options.data])
    if not has_language_models:
        options.refuse([*LANGUAGE_MODEL_OPTIONS, "convention", "prompts"], "without a language model")
    if not has_classifiers:
        options.refuse(["data"], "without a classifier")
    if options.prompts is None:
        options.refuse(["label_value"], "without --prompts")
    if options.data is None:
        options.refuse(["pair_column", "label_separator"], "without --data")
    if options.prompts is None and options.data is None:
        options.refuse(["text_column", "label_column"], "without --prompts or --data")


def _check_folder(folder: Path) -> None:
    """A report may replace an earlier report, and nothing else."""
    page = folder / "report.html"
    check_output(page, [])
    if page.exists() and f"<title>{TITLE}</title>".encode() in page.read_bytes():
        return
    for path in (page, *(folder / f"{name}{suffix}" for name in FILES for suffix in (".tsv", ".png"))):
        if path.exists():
            raise InputError(f"The report would replace {path}. Choose another folder.")


def _long(arrays: Mapping[str, np.ndarray], *names: str) -> pd.DataFrame:
    """Each model's matrix as rows of: model, row index, column index, value."""
    rows = ([model, *index, value] for model, array in arrays.items() for index, value in np.ndenumerate(array))
    return pd.DataFrame(rows, columns=["model", *names])


def _prompts(options: InspectOptions) -> tuple[list[str], list[str]]:
    if options.prompts is None:
        return [], []
    table = Table(options.prompts, [options.text_column] if options.text_column else PROMPT_COLUMNS, options)
    frame = table.frame()
    prompts = cells_as_text(frame[table.require(options.text_column, PROMPT_COLUMNS, "--text-column")], required=True)
    labels = cells_as_text(frame[table.require(options.label_column, LABEL_COLUMNS, "--label-column")], required=True)
    labels, chosen = labels.str.casefold(), [value.casefold() for value in options.label_value]
    if absent := [value for value in chosen if value not in set(labels)]:
        raise InputError(f"No prompt has the label {absent[0]!r}.")
    if chosen:
        labels = labels.isin(chosen).map({True: ", ".join(chosen), False: "others"})
    if not 2 <= labels.nunique() < len(labels):
        raise InputError("A silhouette needs at least two labels, and more prompts than labels.")
    return prompts.tolist(), labels.tolist()


def _language_models(report: Report, names: list[str], texts: list[str], options: InspectOptions) -> None:
    prompts, labels = _prompts(options)
    words = texts[0].split()[:MAX_COLOURED_WORDS]
    decay, precision, attention, bits, vectors, methods = {}, {}, {}, {}, {}, []
    for name in names:
        scorer = load_scorer(name, None, options)
        methods.append(scorer.method())
        (scores,) = scorer.score([words], " ")
        bits[name] = scores.word_bits(len(words), options.boundary_correction)
        if prompts:
            vectors[name] = prediction_vectors(scorer, prompts)
        if (shares := attention_by_distance(scorer, texts)) is not None:
            attention[name] = shares
        if getattr(scorer.model.config, "memory_noise", False):
            config, decay[name] = scorer.model.config, scorer.model.decay_rates().detach().cpu().numpy()
            curves = config.base_precision * np.exp(-decay[name][..., None].astype(float) * np.arange(config.context))
            precision[name] = curves.mean(1) + config.precision_floor

    if decay:
        report.section("Forgetting", "θ is how fast a head's memory of a token loses precision with distance.")
        decay_maps(report, decay)
        report.section("Precision", "τ plus the floor, as the mean over each layer's heads.")
        _layer_curves(report, "precision", precision, "precision")
    if attention:
        _locality(report, attention)
    report.section("Surprisal", "A darker word is more surprising, up to 20 bits. Point at a word for its value.")
    for name, values in bits.items():
        report.coloured(name, words, values / 20, (f"{value:.1f} bits" for value in values))
    table = _long(bits, "word", "surprisal")
    report.table("surprisal", table.assign(word=np.array(words, object)[table.word]), show=False)
    if vectors:
        _geometry(report, vectors, labels)
    report.section("Method", "How each language model was scored.")
    report.table("method", pd.DataFrame(methods).dropna(axis=1, how="all"))


def _locality(report: Report, attention: Mapping[str, np.ndarray]) -> None:
    report.section("Attention locality", "The share of attention at each distance, and the mean attended distance.")
    _layer_curves(report, "attention", attention, "share")
    reach = {name: shares @ np.arange(shares.shape[1]) for name, shares in attention.items()}
    report.table("locality", _long(reach, "layer", "mean_distance"), show=False)
    report.table(
        None, pd.DataFrame([{"model": n, **{f"layer {i}": x for i, x in enumerate(r)}} for n, r in reach.items()])
    )


def decay_maps(report: Report, decay: Mapping[str, np.ndarray]) -> None:
    """θ by layer and head, for each model, on one scale."""
    report.table("decay", _long(decay, "layer", "head", "decay"), show=False)
    with report.panels("decay", list(decay)) as axes:
        for panel, rates in zip(axes, decay.values(), strict=True):
            image = panel.imshow(rates, vmin=0, vmax=max(map(np.max, decay.values())), origin="lower", aspect="auto")
            panel.set(xlabel="head", ylabel="layer")
            panel.locator_params(integer=True, min_n_ticks=1)
        axes[0].figure.colorbar(image, ax=list(axes), label="θ")


def _layer_curves(report: Report, name: str, curves: Mapping[str, np.ndarray], quantity: str) -> None:
    from matplotlib import colormaps

    report.table(name, _long(curves, "layer", "distance", quantity), show=False)
    with report.panels(name, list(curves), sharey=True) as axes:
        for panel, layers in zip(axes, curves.values(), strict=True):
            for layer, curve in enumerate(layers):
                label = f"layer {layer}" if layer in (0, len(layers) - 1) else None
                panel.plot(np.log10(curve.clip(min=1e-8)), color=colormaps["viridis"](layer / len(layers)), label=label)
            panel.set(xlabel="distance in tokens", ylabel=f"log₁₀ {quantity}")
            panel.set_xscale("symlog", linthresh=1, linscale=0.3)
            panel.xaxis.set_major_formatter("{x:g}")
            panel.set_xlim(left=0)
            panel.legend()


def _geometry(report: Report, vectors: Mapping[str, np.ndarray], labels: list[str]) -> None:
    summary, points = geometry(vectors, labels)
    report.section(
        "Geometry of predictions",
        "Compression is the mean distance between the prompts' next-token predictions: less is more compressed. "
        "The silhouette says how far they cluster by label.",
    )
    report.table("geometry", summary)
    report.table("pca", points, show=False)
    with report.panels("pca", list(vectors), sharex=True, sharey=True) as axes:
        for panel, (_, model) in zip(axes, points.groupby("model", sort=False), strict=True):
            for label, group in model.groupby("label"):
                panel.scatter(group.pc1, group.pc2, s=6, alpha=0.6, label=label)
            panel.set(xlabel="component 1", ylabel="component 2")
        axes[0].legend()


def _classifiers(report: Report, names: list[str], texts: list[str], options: InspectOptions) -> None:
    from ...classification.metrics import classification_metrics, reliability

    fields = ["trust_remote_code", "revision", "device", "dtype"]
    if options.data:
        fields += ["text_column", "pair_column", "encoding", "quoting", "sheet"]
    shared = {name: value for name, value in options.to_dict().items() if name in fields}
    layers, metrics, bins, explanations = [], [], {}, {}
    for name in names:
        log.info("Inspecting %s.", name)
        source: Any = options.data or pd.DataFrame({"text": texts, "text_pair": texts})
        predictor = Predictor(name, source, None, PredictOptions.parse(shared))
        frame, config = predictor.table.frame(), predictor.model.config
        explanations[name] = predictor.explain(3)
        scores, means = classify(predictor.model, predictor.encode(frame), diagnose=True)
        for layer in range(config.num_hidden_layers):
            layers.append(
                {"model": name, "layer": layer} | {kind: means[f"{kind}_layer_{layer}"] for kind in DIAGNOSTICS}
            )
        chosen = options.label_column, options.label_separator
        if options.data and (labels := read_labels(predictor.table, frame, predictor.columns, *chosen)):
            rows = [row or () for row in labels.rows]
            known = [
                index
                for index, row in enumerate(labels.rows)
                if row is not None
                and (not row or row[0] in predictor.names or row[0].casefold() not in (*MISSING_LABELS, "-1"))
            ]
            if known:
                truth = label_targets(
                    [rows[index] for index in known], predictor.names, is_multi_label(config), options.data
                )
                metrics.append({"model": name, "rows": len(known)} | classification_metrics(scores[known], truth))
                bins[name] = reliability(scores[known], truth)

    report.section(
        "Classifier layers",
        "Means over tokens: the budget, the entropy of attention before the gate (1 is uniform), the standard "
        "deviation of the attention scores, and the RMS of each branch before it is normalised.",
    )
    report.table("layers", pd.DataFrame(layers))
    report.section("Budgets", "A darker token has a larger budget. Point at a token for its signals.")
    for name, explanation in explanations.items():
        for caption, tokens in explained_rows(explanation):
            colour_by_budget(report, f"{name}. {caption}", tokens)
    report.section("Calibration", "A calibrated model lies on the diagonal." if bins else "This needs labelled --data.")
    if bins:
        report.table("metrics", pd.DataFrame(metrics))
        report.table("reliability", pd.concat(bins, names=["model", None]).reset_index(0), show=False)
        with report.panels("reliability", list(bins), (3.2, 3.2)) as axes:
            for panel, table in zip(axes, bins.values(), strict=True):
                panel.plot([0, 1], [0, 1], color="0.75")
                panel.plot(table.confidence, table.accuracy, linewidth=1)
                panel.scatter(table.confidence, table.accuracy, s=8 + 150 * table.decisions / table.decisions.sum())
                panel.set(xlabel="confidence", ylabel="accuracy")
