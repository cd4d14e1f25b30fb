"""The options of `effects` and `suites`."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from ...common.options import doc
from ...errors import InputError, option
from ..options import MAX_LAGS, ScoringOptions


class SentenceOptions(ScoringOptions, kw_only=True, frozen=True):
    """How words and regions make up a sentence."""

    word_separator: Annotated[
        str | None, doc("What joins regions, or words. By default a space, except at punctuation and unspaced scripts.")
    ] = None


class EffectOptions(SentenceOptions, kw_only=True, frozen=True):
    contrast: Annotated[
        list[tuple[str, str]],
        doc("Two conditions, the treatment first. They are columns, if those stand side by side."),
    ] = []
    interaction: Annotated[list[tuple[str, str, str, str]], doc("Four conditions, for (A − B) − (C − D).")] = []
    item_column: Annotated[list[str], doc("Columns that together identify an item. The default is item.")] = []
    condition_column: Annotated[
        list[str], doc("Column of the conditions. With one for each factor, a condition is named LEVEL/LEVEL.")
    ] = []
    text_column: Annotated[str | None, doc("Column of the sentences, or of the regions' words.")] = None
    critical_column: Annotated[
        list[str],
        doc("Column of the critical word or its number, unless it is *marked*. Side by side, each may have its own."),
    ] = []
    count_from: Annotated[int, Meta(ge=0, le=1), doc("The number of a sentence's first word.")] = 1
    region_column: Annotated[str | None, doc("Column of the regions, in a table with a region or a word a row.")] = None
    critical_region: Annotated[str | None, doc("The critical one among them.")] = None
    spillover: Annotated[int, Meta(ge=0, le=MAX_LAGS), doc("Words after the critical one to test too.")] = 2
    group_column: Annotated[str | None, doc("Give the effects for each group of items in this column.")] = None
    calibrate: Annotated[str | None, doc("Reading times, or reading-times' results, to turn effects into ms.")] = None
    unit: Annotated[Literal["bits", "nats"], doc("Unit of the effects.")] = "bits"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.region_column is None) != (self.critical_region is None):
            raise InputError(f"{option('region_column')} and {option('critical_region')} need each other.")
        if self.region_column and self.critical_column:
            raise InputError(f"Pass either {option('critical_region')} or {option('critical_column')}.")

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """A lone contrast needs no list around it, and conditions may be numbers."""
        for name in ("contrast", "interaction"):
            given = values.get(name)
            if isinstance(given, list | tuple) and given:
                several = given if all(isinstance(part, list | tuple) for part in given) else [given]
                values = values | {name: [list(map(str, conditions)) for conditions in several]}
        return super().parse(values)


class SuiteOptions(SentenceOptions, kw_only=True, frozen=True):
    good_column: Annotated[str | None, doc("Column of the good sentences. The default is sentence_good.")] = None
    bad_column: Annotated[str | None, doc("Column of the bad sentences. The default is sentence_bad.")] = None
    suite_column: Annotated[str | None, doc("Column that divides a table into suites. The default is UID.")] = None
    first_prediction: Annotated[bool, doc("Judge a SyntaxGym item by its suite's first prediction, not by all.")] = (
        False
    )
