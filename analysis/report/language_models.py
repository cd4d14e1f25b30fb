"""The sections of `inspect` on language models: their memory, attention, surprisal and geometry."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import pandas as pd

from ...common.variants import Variant
from ...errors import InputError
from ...memory import abilities, forgetting_curve
from ...tabular.cells import cells_as_text
from ...tabular.column_names import LABEL, PROMPT
from ...tabular.reader import open_table
from ..figures import MARKERS
from ..lm.geometry import Attention, attention_by_distance, geometry, prediction_vectors
from ..lm.models import say_method, scorers
from ..options import InspectOptions
from .page import Report

MAX_COLOURED_WORDS = 300
DARKEST_BITS = 20


def _long(arrays: Mapping[str, np.ndarray], *names: str) -> pd.DataFrame:
    """Each model's matrix as rows of: model, row index, column index, value."""
    rows = ([model, *index, value] for model, array in arrays.items() for index, value in np.ndenumerate(array))
    return pd.DataFrame(rows, columns=["model", *names])


def _prompts(options: InspectOptions) -> tuple[list[str], list[str]]:
    if options.prompts is None:
        return [], []
    table = open_table(options.prompts, PROMPT.candidates(options.text_column), options)
    frame = table.frame()
    prompts = cells_as_text(frame[table.require(PROMPT, options.text_column)], required=True)
    labels = cells_as_text(frame[table.require(LABEL, options.label_column)], required=True).str.casefold()
    chosen = [value.casefold() for value in options.label_value]
    for value in chosen:
        if value not in set(labels):
            raise InputError(f"No prompt has the label {value!r}.")
    if chosen:
        labels = labels.isin(chosen).map({True: ", ".join(chosen), False: "others"})
    if not 2 <= labels.nunique() < len(labels):
        raise InputError("A silhouette needs at least two labels, and more prompts than labels.")
    return prompts.tolist(), labels.tolist()


def add_language_models(report: Report, variants: list[Variant], texts: list[str], options: InspectOptions) -> None:
    prompts, labels = _prompts(options)
    words = texts[0].split()[:MAX_COLOURED_WORDS]
    methods = []
    decay, precision, attention, bits, vectors = {}, {}, {}, {}, {}  # each by the model's name
    for variant, scorer in scorers(variants, None, options):
        name = variant.name
        say_method(scorer, scorer.method())
        methods.append(scorer.method())
        (scores,) = scorer.score([words], " ")
        bits[name] = scores.word_bits(len(words), options.boundary_correction)
        if prompts:
            vectors[name] = prediction_vectors(scorer, prompts)
        shares = attention_by_distance(scorer, texts)
        if shares is not None:
            attention[name] = shares
        config = scorer.model.config
        if abilities(config).is_trainable:
            rates = scorer.model.decay_rates().detach().cpu()
            by_head = forgetting_curve(config).precision(rates.double(), config.context)
            decay[name] = rates.numpy()
            precision[name] = by_head.mean(1).numpy() + config.precision_floor

    if decay:
        report.section("Forgetting", "θ is how fast a head's memory of a token loses precision with distance.")
        decay_maps(report, decay)
        report.section("Precision", "τ plus the floor, as the mean over each layer's heads.")
        _layer_curves(report, "precision", precision, "precision")
    if attention:
        _locality(report, attention)
    report.section(
        "Surprisal", f"A darker word is more surprising, up to {DARKEST_BITS} bits. Point at one for its value."
    )
    for name, values in bits.items():
        report.coloured(name, words, values / DARKEST_BITS, (f"{value:.1f} bits" for value in values))
    table = _long(bits, "word", "surprisal")
    report.table("surprisal", table.assign(word=np.array(words, object)[table.word]), show=False)
    if vectors:
        _geometry(report, vectors, labels)
    report.section("Method", "How each language model was scored.")
    report.table("method", pd.DataFrame(methods).dropna(axis=1, how="all"))


def _locality(report: Report, attention: Mapping[str, Attention]) -> None:
    report.section("Attention locality", "The share of attention at each distance, and the mean attended distance.")
    shares = {name: own.shares for name, own in attention.items()}
    uniform = {name: own.uniform for name, own in attention.items()}
    _layer_curves(report, "attention", shares, "share", uniform)
    reach = {name: _mean_distance(own) for name, own in shares.items()}
    report.table("locality", _long(reach, "layer", "mean_distance"), show=False)
    side_by_side = pd.DataFrame({name: pd.Series(own) for name, own in reach.items()}).T.add_prefix("layer ")
    side_by_side.insert(0, "if uniform", [_mean_distance(own) for own in uniform.values()])
    report.table(None, side_by_side.reset_index(names="model"))


def _mean_distance(shares: np.ndarray) -> np.ndarray:
    return shares @ np.arange(shares.shape[-1])


def decay_maps(report: Report, decay: Mapping[str, np.ndarray]) -> None:
    """θ by layer and head, for each model, on one scale."""
    report.table("decay", _long(decay, "layer", "head", "decay"), show=False)
    with report.panels("decay", list(decay)) as axes:
        for panel, rates in zip(axes, decay.values(), strict=True):
            image = panel.imshow(rates, vmin=0, vmax=max(map(np.max, decay.values())), origin="lower", aspect="auto")
            panel.set(xlabel="head", ylabel="layer")
            panel.locator_params(integer=True, min_n_ticks=1)
        axes[0].figure.colorbar(image, ax=list(axes), label="θ")


def _layer_curves(
    report: Report,
    name: str,
    curves: Mapping[str, np.ndarray],
    quantity: str,
    uniform: Mapping[str, np.ndarray] | None = None,
) -> None:
    from matplotlib import colormaps

    report.table(name, _long(curves, "layer", "distance", quantity), show=False)
    with report.panels(name, list(curves), sharey=True) as axes:
        for panel, (model, layers) in zip(axes, curves.items(), strict=True):
            for layer, curve in enumerate(layers):
                label = f"layer {layer}" if layer in (0, len(layers) - 1) else None
                panel.plot(np.log10(curve.clip(min=1e-8)), color=colormaps["viridis"](layer / len(layers)), label=label)
            if uniform:
                panel.plot(np.log10(uniform[model]), "--", color="black", linewidth=1, label="uniform attention")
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
            for marker, (label, group) in zip(cycle(MARKERS), model.groupby("label")):
                panel.scatter(group.pc1, group.pc2, s=6, alpha=0.6, marker=marker, linewidths=0, label=label)
            panel.set(xlabel="component 1", ylabel="component 2")
        axes[0].legend()
