"""The effects that models predict for a factorial experiment."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...common.messages import log
from ...common.options import takes_keywords
from ...common.variants import Variant, as_variants
from ...errors import InputError, option
from ...tabular.reader import Source
from ..significance import holm, paired_test
from .calibration import slopes_in_ms
from .critical import Stimulus, bare
from .figures import save_effect_figure
from .items import Contrast, Items, planned_contrasts, read_items
from .options import EffectOptions
from .sentences import Scored, score_items

SHOWN_WORDS = 30


@dataclass
class Effects:
    """
    Attributes:
        results: for each model, contrast, group and region, the mean effect over items, its 95% t interval and its
            two-sided test. Region 0 is the critical word, and region n the nth word after it.
        items: the words and the surprisal of each region of each sentence.
    """

    results: pd.DataFrame
    items: pd.DataFrame

    def save_figure(self, path: str | Path) -> None:
        """Plot each effect over the regions. The file is a PNG, PDF or SVG."""
        save_effect_figure(self.results, path)


@takes_keywords(EffectOptions)
def effects(
    models: str | Path | Variant | Sequence[str | Path | Variant] | Mapping[str, Any],
    data: Source,
    *,
    options: EffectOptions,
) -> Effects:
    """How much more surprising language models find each treatment than its control, at and after the critical word."""
    variants = as_variants(models)
    options.check_formats([data])
    contrasts = planned_contrasts(options)
    items = read_items(data, contrasts, options)
    _show_critical_words(items, contrasts)
    stimuli = [stimulus for conditions in items.values() for stimulus in conditions.values()]
    if not options.start_token and any(stimulus.critical.start == 0 for stimulus in stimuli):
        raise InputError(f"A sentence's first word has no surprisal with {option('start_token', False)}.")
    slopes = slopes_in_ms(variants, options.calibrate, options) if options.calibrate else {}

    separator = options.word_separator
    if separator is None and not options.region_column:  # A whole sentence has its own spaces.
        separator = " "
    sentences = [[stimulus.words for stimulus in conditions.values()] for conditions in items.values()]
    results = []
    regions = []
    for scored in score_items(variants, sentences, separator, options):
        regions.append(pd.DataFrame(_regions(scored, items, slopes.get(scored.model), options)))
        table = pd.DataFrame([row for contrast in contrasts for row in _effects(regions[-1], contrast, items)])
        table.insert(list(table).index("p_value") + 1, "p_holm", holm(table.p_value))
        results.append(table.assign(unit=options.unit, **scored.method))
    unused = [] if options.group_column else ["group"]
    return Effects(*(pd.concat(parts, ignore_index=True).drop(columns=unused) for parts in (results, regions)))


def _show_critical_words(items: Items, contrasts: list[Contrast]) -> None:
    first_item = next(iter(items.values()))
    log.info("The first item has: %s", " | ".join(" ".join(stimulus.words) for stimulus in first_item.values()))
    for contrast in contrasts:
        found = []
        for key in contrast.items_among(items):
            words = [items[key][condition].critical_words for condition in contrast.weights]
            found.append(words[:1] if len(set(map(bare, words))) == 1 else words)
        shown = ", ".join(" / ".join(words) for words in found[:SHOWN_WORDS]) + ", …" * (len(found) > SHOWN_WORDS)
        log.info("The critical words of %s: %s", contrast.name, shown)
        differing = [words for words in found if len(words) > 1]
        if differing:
            log.warning(
                "In %s of %s items of %s, the critical word differs between the conditions, as in %s.",
                *(len(differing), len(found), contrast.name, " / ".join(differing[0])),
            )


def _regions(
    scored: Scored, items: Items, slopes: np.ndarray | None, options: EffectOptions
) -> Iterator[dict[str, Any]]:
    per_bit = 1 if options.unit == "bits" else math.log(2)
    for (key, conditions), bits_of in zip(items.items(), scored.bits, strict=True):
        for condition, stimulus in conditions.items():
            bits = bits_of[stimulus.words]
            head = {"model": scored.model, "group": key.group, "item": key.name, "condition": condition}
            for region, place in enumerate(_places(stimulus, options.spillover)):
                words = " ".join(stimulus.words[place])
                row = head | {"region": region, "words": words, "surprisal": bits[place].sum() * per_bit}
                yield row if slopes is None else row | {"ms": np.convolve(bits, slopes)[place].sum()}


def _places(stimulus: Stimulus, spillover: int) -> list[slice]:
    """The critical words, and each word after them that the sentence has."""
    later = range(stimulus.critical.stop, len(stimulus.words))[:spillover]
    return [stimulus.critical, *(slice(word, word + 1) for word in later)]


def _effects(regions: pd.DataFrame, contrast: Contrast, items: Items) -> Iterator[dict[str, Any]]:
    rows = regions[regions.condition.isin(contrast.weights)]
    measures = [name for name in ("surprisal", "ms") if name in rows]
    weighted = rows[measures].mul(rows.condition.map(contrast.weights), axis=0)
    # An item whose sentence has ended in some condition has no difference in that region.
    by_item = weighted.groupby([rows.group, rows.region, rows["item"]], sort=False)
    differences = by_item.sum(min_count=len(contrast.weights)).dropna()
    for group in dict.fromkeys(key.group for key in contrast.items_among(items)):
        for region, own in differences.xs(group).groupby("region"):
            test = paired_test(own.surprisal.to_numpy(), "t")
            row = {"model": regions.model[0], "contrast": contrast.name, "group": group, "region": region}
            row |= {"items": len(own), "effect": test["difference"]}
            row |= {name: test.get(name, np.nan) for name in ("low", "high", "p_value")}
            if "ms" in own:
                in_ms = paired_test(own.ms.to_numpy(), "t")
                row |= {"effect_ms": in_ms["difference"], "low_ms": in_ms.get("low"), "high_ms": in_ms.get("high")}
            yield row
