"""Reading SyntaxGym suites and tables of minimal pairs. A pair is an item whose formula is "good < bad"."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import pandas as pd
from msgspec import Meta

from ...common.files import open_text, require_file, suffix
from ...common.messages import log
from ...errors import InputError, option
from ...tabular.cells import cells_as_text
from ...tabular.column_names import BAD_SENTENCE, GOOD_SENTENCE, PAIR_ID, SUITE
from ...tabular.formats import MAX_ARRAY
from ...tabular.reader import TABLE_SUFFIXES, Source, open_table
from .formula import WHOLE_SENTENCE, Formula
from .options import SuiteOptions
from .sentences import Words, without_judgement, words_of

OVERALL = "overall"  # what results call all suites together
GOOD_IS_LIKELIER = Formula("(*;%good%) < (*;%bad%)")


class Sentence(NamedTuple):
    parts: Words  # the regions that are not empty. Each is scored as one unit, and keeps its own spaces.
    regions: dict[str, slice]  # of the parts, by number


class Item(NamedTuple):
    suite: str
    name: str
    conditions: dict[str, Sentence]
    predictions: list[Formula]


class _Region(msgspec.Struct):
    region_number: int
    content: str


class _Condition(msgspec.Struct):
    condition_name: str
    regions: list[_Region]


class _Item(msgspec.Struct):
    conditions: list[_Condition]
    item_number: int | str | None = None


class _Prediction(msgspec.Struct):
    formula: str


class _Meta(msgspec.Struct):
    name: str = ""
    metric: str = "sum"


class _SyntaxGymFile(msgspec.Struct):
    items: Annotated[list[_Item], Meta(min_length=1)]
    predictions: Annotated[list[_Prediction], Meta(min_length=1)]
    meta: _Meta = msgspec.field(default_factory=_Meta)


def _sources(data: Source | Sequence[Source]) -> list[Source]:
    """The tables and files, with each folder's files in its place."""
    sources: list[Source] = []
    for source in [data] if isinstance(data, str | Path | pd.DataFrame) else data:
        if isinstance(source, pd.DataFrame) or not Path(source).is_dir():
            sources.append(source if isinstance(source, pd.DataFrame) else require_file(source))
            continue
        visible_files = (path for path in Path(source).iterdir() if not path.name.startswith((".", "~$")))
        found = sorted(path for path in visible_files if suffix(path) in TABLE_SUFFIXES)
        if not found:
            raise InputError(f"{source} holds no suite or table ({', '.join(TABLE_SUFFIXES)}).")
        sources += found
    return sources


def read_items(data: Source | Sequence[Source], options: SuiteOptions) -> list[Item]:
    sources = _sources(data)
    if not sources:
        raise InputError("Name a suite, or a table of minimal pairs.")
    options.check_formats(sources)
    by_source = [_items_of(source, options) for source in sources]
    sources_of_suite = Counter(suite for own in by_source for suite in {item.suite for item in own})
    items = [
        item._replace(name=f"{_name(source)}:{item.name}") if sources_of_suite[item.suite] > 1 else item
        for source, own in zip(sources, by_source, strict=True)
        for item in own
    ]
    for (suite, name), count in Counter((item.suite, item.name) for item in items).items():
        if count > 1:
            raise InputError(f"The suite {suite!r} has item {name} twice. Is a file given twice?")
        if suite == OVERALL:
            raise InputError(f"A suite cannot be named {OVERALL!r}, which stands for all of them.")
    return items


def _items_of(source: Source, options: SuiteOptions) -> list[Item]:
    """A JSON file may be a table of pairs too, and then has none of a suite's keys."""
    if isinstance(source, Path) and suffix(source) == ".json":
        with open_text(source, options.encoding) as file:
            text = file.read(MAX_ARRAY + 1)
        if any(f'"{key}"' in text for key in ("predictions", "region_number", "condition_name")):
            return _syntaxgym_items(source, text, options)
    return list(_pairs(source, options))


def _name(source: Source) -> str:
    return "pairs" if isinstance(source, pd.DataFrame) else Path(Path(source).name.removesuffix(".gz")).stem


def _syntaxgym_items(path: Path, text: str, options: SuiteOptions) -> list[Item]:
    if len(text) > MAX_ARRAY:
        raise InputError(f"{path} is longer than the limit of {MAX_ARRAY:,} characters.")
    try:
        suite = msgspec.json.decode(text, type=_SyntaxGymFile, strict=False)
        if suite.meta.metric != "sum":
            raise InputError(f"Its metric is {suite.meta.metric!r}, and regions can only be summed.")
        predictions = [Formula(prediction.formula) for prediction in suite.predictions]
        used = predictions[:1] if options.first_prediction else predictions
        if not all(formula.regions for formula in used):
            raise InputError("A formula names no region.")
        if len(used) > 1:
            message = "%s has %s predictions, and an item must meet all. Hu et al. used the first alone, as %s does."
            log.warning(message, path.name, len(used), option("first_prediction", True))
        name = suite.meta.name or _name(path)
        return [_syntaxgym_item(name, number, item, used) for number, item in enumerate(suite.items, 1)]
    except (msgspec.DecodeError, RecursionError, InputError) as error:
        raise InputError(f"{path} is no valid SyntaxGym suite. {str(error).removesuffix('.')}.") from error


def _syntaxgym_item(suite: str, number: int, item: _Item, predictions: list[Formula]) -> Item:
    name = str(number if item.item_number is None else item.item_number)
    conditions: dict[str, Sentence] = {}
    for condition in item.conditions:
        regions = {str(region.region_number): region.content for region in sorted(condition.regions, key=_number)}
        if condition.condition_name in conditions or len(regions) < len(condition.regions):
            raise InputError(f"Item {name} has the condition {condition.condition_name!r}, or a region of it, twice.")
        conditions[condition.condition_name] = _sentence(regions)
    needed = [region for formula in predictions for region in formula.regions]
    for region in needed:
        if region.condition not in conditions or not conditions[region.condition].parts:
            raise InputError(f"Item {name} lacks the condition {region.condition!r}, which a formula names.")
        if region.number not in conditions[region.condition].regions:
            raise InputError(f"Item {name} lacks region {region.number} in the condition {region.condition!r}.")
    return Item(suite, name, {region.condition: conditions[region.condition] for region in needed}, predictions)


def _number(region: _Region) -> int:
    return region.region_number


def _sentence(regions: dict[str, str]) -> Sentence:
    parts: list[str] = []
    places = {WHOLE_SENTENCE: slice(None)}
    for number, content in regions.items():
        start = len(parts)
        if words := words_of(content):
            parts.append(" ".join(words))
        places[number] = slice(start, len(parts))
    return Sentence(tuple(parts), places)


def _pairs(source: Source, options: SuiteOptions) -> Iterator[Item]:
    table = open_table(source, GOOD_SENTENCE.candidates(options.good_column), options)
    good = table.require(GOOD_SENTENCE, options.good_column)
    bad = table.require(BAD_SENTENCE, options.bad_column)
    if good == bad:
        raise InputError(f"{option('good_column')} and {option('bad_column')} must be different columns.")
    suite = table.find(SUITE, options.suite_column)
    frame = table.frame()
    if frame.empty:
        raise InputError(f"{table.name} holds no pairs.")
    pairs = pd.DataFrame({"good": cells_as_text(frame[good], True), "bad": cells_as_text(frame[bad], True)})
    pairs["suite"] = cells_as_text(frame[suite], required=True) if suite else _name(source)
    pairs["item"] = (pairs.groupby("suite").cumcount() + 1).astype(str)
    for column in filter(None, map(table.column_if_any, PAIR_ID)):
        names = cells_as_text(frame[column])
        if not pairs.assign(item=names).duplicated(["suite", "item"]).any():
            pairs["item"] = names
            break
    for pair in pairs.to_dict("records"):
        conditions = {name: _sentence({"1": without_judgement(pair[name])}) for name in ("good", "bad")}
        if not all(sentence.parts for sentence in conditions.values()):
            raise InputError(f"Pair {pair['item']} of {table.name} has a sentence without words.")
        if any(re.search(r"\*\w[^*]*\*", sentence.parts[0]) for sentence in conditions.values()):
            raise InputError(f"Pair {pair['item']} of {table.name} has *marks*, which a model would read. Remove them.")
        yield Item(pair["suite"], pair["item"], conditions, [GOOD_IS_LIKELIER])
