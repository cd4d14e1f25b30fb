"""How often models get minimal pairs and SyntaxGym items right."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ...common.messages import log
from ...common.options import takes_keywords
from ...common.variants import Variant, as_variants
from ...tabular.reader import Source
from ..significance import holm
from .figures import save_accuracy_figure
from .formula import Region
from .options import SuiteOptions
from .sentences import Words, score_items
from .suite_files import GOOD_IS_LIKELIER, OVERALL, Item, read_items

COMPARISON_COLUMNS = ["suite", "model", "against", "items", "only_model", "only_against", "difference", "p_value"]


@dataclass
class SuiteResults:
    """
    Attributes:
        results: for each model and suite, the accuracy with its 95% Wilson interval, and how the model was scored.
        items: each model's verdict on each item, with the total surprisals of a minimal pair in bits.
        comparisons: McNemar's exact test between each two models, for each suite.
    """

    results: pd.DataFrame
    items: pd.DataFrame
    comparisons: pd.DataFrame

    def save_figure(self, path: str | Path) -> None:
        """Plot the accuracies. The file is a PNG, PDF or SVG."""
        save_accuracy_figure(self.results, path)


@takes_keywords(SuiteOptions)
def suites(
    models: str | Path | Variant | Sequence[str | Path | Variant] | Mapping[str, Any],
    data: Source | Sequence[Source],
    *,
    options: SuiteOptions,
) -> SuiteResults:
    """Run language models on minimal pairs and SyntaxGym suites: files, folders of them, or DataFrames."""
    variants = as_variants(models)
    items = read_items(data, options)
    sentences = [[sentence.parts for sentence in item.conditions.values()] for item in items]
    log.info("Items: %s. The first has: %s", f"{len(items):,}", " | ".join(map(" ".join, sentences[0])))

    pairs = np.array([item.predictions == [GOOD_IS_LIKELIER] for item in items])
    results = []
    verdicts = []
    for scored in score_items(variants, sentences, options.word_separator, options):
        own = pd.DataFrame([_verdict(item, bits) for item, bits in zip(items, scored.bits, strict=True)])
        own.insert(0, "model", scored.model)
        verdicts.append(own)
        for suite, rows in _by_suite(own):
            chance = 0.5 if pairs[rows.index].all() else np.nan  # A formula's chance depends on its parts.
            accuracy = _accuracy(rows.correct) | {"chance": chance}
            results.append({"model": scored.model, "suite": suite} | accuracy | scored.method)
    return SuiteResults(pd.DataFrame(results), pd.concat(verdicts, ignore_index=True), _comparisons(verdicts))


def _verdict(item: Item, bits: dict[Words, np.ndarray]) -> dict[str, Any]:
    def surprisal(region: Region) -> float:
        sentence = item.conditions[region.condition]
        return bits[sentence.parts][sentence.regions[region.number]].sum()

    is_correct = all(formula.holds(surprisal) for formula in item.predictions)
    verdict = {"suite": item.suite, "item": item.name, "correct": is_correct}
    if item.predictions == [GOOD_IS_LIKELIER]:
        verdict |= {f"surprisal_{region.condition}": surprisal(region) for region in GOOD_IS_LIKELIER.regions}
    return verdict


def _by_suite(verdicts: pd.DataFrame) -> Iterator[tuple[Any, pd.DataFrame]]:
    yield from verdicts.groupby("suite", sort=False)
    if verdicts.suite.nunique() > 1:
        yield OVERALL, verdicts


def _accuracy(correct: pd.Series) -> dict[str, Any]:
    interval = stats.binomtest(int(correct.sum()), len(correct)).proportion_ci(method="wilson")
    return {"items": len(correct), "accuracy": correct.mean(), "low": interval.low, "high": interval.high}


def _comparisons(verdicts: list[pd.DataFrame]) -> pd.DataFrame:
    """Holm corrects the overall tests as one family, and those of the single suites as another."""
    rows = []
    for one, other in combinations(verdicts, 2):
        for suite, own in _by_suite(one):
            theirs = other.loc[own.index]
            wins = int((own.correct & ~theirs.correct).sum())
            losses = int((~own.correct & theirs.correct).sum())
            p_value = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
            difference = (wins - losses) / len(own)
            rows.append([suite, one.model[0], other.model[0], len(own), wins, losses, difference, p_value])
    table = pd.DataFrame(rows, columns=COMPARISON_COLUMNS)
    return table.assign(p_holm=table.p_value.astype(float).groupby(table.suite == OVERALL).transform(holm))
