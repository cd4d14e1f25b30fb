"""The numbers of a reading-time table in the units that the fit needs. A doubtful unit or language is refused."""

import math
from functools import cache

import numpy as np
import pandas as pd

from ...errors import InputError, option
from ..options import ReadingTimeOptions

SHORTEST_MEDIAN_MS = 20
MOST_MISSING_CODES = 5  # negative values such as -1 and -99. More of them are residuals.
LEAST_ENGLISH_ZIPF = 4.3  # English prose has a mean near 5.7, and German prose near 3.3 by English frequencies.


def milliseconds(times: pd.Series, options: ReadingTimeOptions) -> np.ndarray:
    if options.time_unit is None:
        median = times[times > 0].median()
        if median < SHORTEST_MEDIAN_MS or times[times < 0].nunique() > MOST_MISSING_CODES:
            raise InputError(
                f"Column {times.name!r} runs from {times.min():g} to {times.max():g}, unlike times in ms. Pass "
                f"{option('time_unit', 's')} for seconds, {option('time_unit', 'other')} for logarithms or residuals, "
                f"or {option('time_unit', 'ms')}."
            )
    return times.to_numpy() * (1000 if options.time_unit == "s" else 1)


def bits(name: str, values: np.ndarray, stated_units: set[str], options: ReadingTimeOptions) -> np.ndarray:
    """A column of ready surprisals. Our own tables state their unit, and otherwise the option or the name does."""
    values = -values if options.log_probabilities else values
    present = values[~np.isnan(values)]
    if len(present) and (present < 0).mean() > 0.9:
        if options.log_probabilities:
            remedy = f"Leave out {option('log_probabilities', True)}."
        else:
            remedy = f"Pass {option('log_probabilities', True)} and {option('unit')}."
        raise InputError(f"Column {name!r} gives negative surprisals. {remedy}")
    if len(present) and present.min() >= 0 and present.max() <= 1 and options.unit is None:
        raise InputError(
            f"Column {name!r} lies between 0 and 1, like probabilities. If it is surprisal, pass {option('unit')}."
        )
    units = stated_units | ({options.unit} if options.unit else set())
    if len(units) > 1:
        raise InputError(f"Column 'surprisal_unit' and {option('unit')} give {name!r} both in bits and in nats.")
    if options.log_probabilities and not units and not any(unit in name.lower() for unit in ("bits", "nats")):
        raise InputError(
            f"Say whether the logarithms in column {name!r} are natural or to base 2: "
            f"{option('unit', 'nats')} or {option('unit', 'bits')}."
        )
    in_nats = units == {"nats"} if units else "nats" in name.lower()
    return values / math.log(2) if in_nats else values


def zipf_frequencies(words: np.ndarray, language: str | None) -> np.ndarray:
    """wordfreq's values. Without a language, the words must look English."""
    import wordfreq

    if (language or "en") not in (languages := wordfreq.available_languages()):
        raise InputError(
            f"wordfreq has no language {language!r}, only {', '.join(sorted(languages))}. "
            f"Pass one of these as {option('language')}, or a {option('frequency_column')}."
        )
    try:
        values = list(map(cache(lambda word: wordfreq.zipf_frequency(word, language or "en")), words))
    except ImportError as error:
        raise InputError(f"Frequencies in {language!r} need `pip install 'wordfreq[cjk]'`.") from error
    spelt = [value for word, value in zip(words, values, strict=True) if any(map(str.isalpha, word))]
    if language is None and spelt and np.mean(spelt) < LEAST_ENGLISH_ZIPF:
        raise InputError(
            f"The words ({' '.join(words[:8])} …) do not look English, and the wrong frequencies would inflate the "
            f"effect of surprisal. Pass {option('language')}, such as de or en, or a {option('frequency_column')}."
        )
    return np.array(values)
