"""The slopes that turn a model's surprisals into milliseconds."""

import numpy as np
import pandas as pd

from ...common.options import InputOptions
from ...common.variants import Variant
from ...errors import InputError, option
from ...tabular.cells import cells_as_text, numbers
from ...tabular.column_names import TIME, WORD
from ...tabular.reader import Table, open_table
from ..options import ScoringOptions
from ..reading.fit import reading_times
from .options import EffectOptions

SLOPE = "slope_lag"


def slopes_in_ms(variants: list[Variant], source: str, options: EffectOptions) -> dict[str, np.ndarray]:
    """Each model's ms per bit, for a word's own surprisal and then for each earlier word's.

    `source` is a table of reading times, or the results that `reading_times` gave for these models.
    """
    try:
        table = open_table(source, [f"{SLOPE}0", *WORD.candidates(), *TIME.candidates()], InputOptions())
        fits = _stored_fits(table) if f"{SLOPE}0" in table.columns else _new_fits(variants, source, options)
    except InputError as error:
        remedy = f"To choose its options, run reading-times first and give its results to {option('calibrate')}."
        raise InputError(f"In the fit of {source}: {error} {remedy}") from error
    slopes = {}
    for variant in variants:
        own = fits[fits.model == variant.name].filter(like=SLOPE)
        if len(own) != 1:
            raise InputError(f"{source} must have one fit of {variant.name}, and has {len(own)}.")
        _check_fit(fits[fits.model == variant.name].iloc[0], variant, source, options)
        slopes[variant.name] = own.to_numpy(float)[0]
    return slopes


def _check_fit(fit: pd.Series, variant: Variant, source: str, options: EffectOptions) -> None:
    """Its slopes must be in ms, and for surprisal as the effects define it."""
    if fit.get("time_unit") == "other":
        raise InputError(f"The times behind {source} are not in ms, so it cannot give effects in ms.")
    if "boundary_correction" not in fit or fit["boundary_correction"] == "":  # It fitted ready surprisals.
        return
    context_words = pd.to_numeric(fit.get("context_words"), errors="coerce")
    fitted = {
        "boundary_correction": str(fit["boundary_correction"]).lower() == "true",
        "context_words": None if pd.isna(context_words) else context_words,
    }
    wanted = options.replace(**{"context_words": variant.context_words} if variant.context_words is not None else {})
    for name, value in fitted.items():
        if value != getattr(wanted, name):
            raise InputError(f"{source} was fitted with another {option(name)} than these effects have.")


def _stored_fits(table: Table) -> pd.DataFrame:
    frame = table.frame()
    model = cells_as_text(frame[table.column("model")])
    described = frame.filter(["time_unit", "boundary_correction", "context_words"]).apply(cells_as_text)
    return frame.filter(like=SLOPE).apply(numbers, decimal=".").assign(model=model, **described)


def _new_fits(variants: list[Variant], source: str, options: EffectOptions) -> pd.DataFrame:
    scoring = {name: getattr(options, name) for name in (*ScoringOptions.__struct_fields__, "word_separator")}
    scoring |= dict.fromkeys(["encoding", "quoting", "sheet"])  # These describe the items' file.
    return reading_times(variants, source, **scoring).results
