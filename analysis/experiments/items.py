"""Reading an experiment's items: a row a sentence, a row a region, or the conditions side by side."""

from collections import defaultdict
from itertools import chain
from typing import Any, NamedTuple

import pandas as pd

from ...common.messages import log
from ...common.options import suggestion
from ...errors import InputError, option
from ...tabular.cells import cells_as_text
from ...tabular.column_names import CONDITION, ITEM, REGION_TEXT, STIMULUS
from ...tabular.reader import Source, Table, open_table
from . import critical
from .critical import Stimulus
from .options import EffectOptions
from .sentences import without_judgement

LEVEL_SEPARATOR = "/"


class ItemKey(NamedTuple):
    group: str  # empty without groups
    name: str


Items = dict[ItemKey, dict[str, Stimulus]]  # each item's sentences, by condition


class Contrast(NamedTuple):
    name: str
    weights: dict[str, int]  # of each condition's surprisal

    @classmethod
    def of(cls, conditions: tuple[str, ...]) -> "Contrast":
        if len(set(conditions)) < len(conditions):
            raise InputError(f"A contrast needs different conditions, unlike {', '.join(conditions)}.")
        if len(conditions) == 2:
            return cls("{} - {}".format(*conditions), dict(zip(conditions, (1, -1), strict=True)))
        return cls("({} - {}) - ({} - {})".format(*conditions), dict(zip(conditions, (1, -1, -1, 1), strict=True)))

    def items_among(self, items: Items) -> list[ItemKey]:
        """An item with none of its conditions belongs to another part of the experiment."""
        own = [key for key, sentences in items.items() if self.weights.keys() & sentences.keys()]
        for key in own:
            for condition in sorted(self.weights.keys() - items[key].keys()):
                raise InputError(f"{_described(key)} lacks the condition {condition!r}.")
        return own


def planned_contrasts(options: EffectOptions) -> list[Contrast]:
    planned = dict.fromkeys([*options.contrast, *options.interaction])
    if not planned:
        raise InputError(f"Name a treatment and its control with {option('contrast')}.")
    return [Contrast.of(conditions) for conditions in planned]


def read_items(data: Source, contrasts: list[Contrast], options: EffectOptions) -> Items:
    """Those sentences that the contrasts need."""
    conditions = list(dict.fromkeys(chain(*options.interaction, *options.contrast)))
    text_role = REGION_TEXT if options.region_column else STIMULUS
    needs = [*ITEM.names, *options.item_column, *text_role.candidates(options.text_column), *conditions]
    table = open_table(data, needs, options)
    frame = table.frame()
    if frame.empty:
        raise InputError(f"{table.name} holds no items.")
    is_side_by_side = not options.condition_column and all(map(table.column_if_any, conditions))
    rows = (_side_by_side if is_side_by_side else _one_below_another)(table, frame, conditions, options)
    holds_numbers = _holds_numbers(rows, options)
    repeats = rows.groupby(["group", "item", "condition", "region"]).size()
    if options.region_column and repeats.min() == repeats.max() > 1:
        raise InputError(f"Every region of every sentence has {repeats.min()} rows. {_tell_apart()}")

    rows_of_sentence = defaultdict(list)
    for row in rows.itertuples(index=False):
        rows_of_sentence[ItemKey(str(row.group), str(row.item)), str(row.condition)].append(row)
    items: Items = defaultdict(dict)
    for (key, condition), own in rows_of_sentence.items():
        try:
            items[key][condition] = _stimulus(own, holds_numbers, options)
        except InputError as error:
            raise InputError(f"{_described(key)}, condition {condition!r}: {error}") from error
    for contrast in contrasts:
        if not contrast.items_among(items):
            raise InputError(f"No item has a sentence for {contrast.name}.")
    return dict(items)


def _described(key: ItemKey) -> str:
    return f"Item {key.name} of group {key.group!r}" if key.group else f"Item {key.name}"


def _tell_apart() -> str:
    return f"Name what tells them apart with {option('group_column')} or {option('item_column')}."


def _cells(table: Table, frame: pd.DataFrame, columns: list[str], required: bool = True) -> Any:
    """The text of a column, or of several with a separator between them. Without a column it is empty."""
    parts = [cells_as_text(frame[table.column(name)], required) for name in columns]
    return parts[0].str.cat(parts[1:], sep=LEVEL_SEPARATOR) if len(parts) > 1 else next(iter(parts), "")


def _shared_cells(table: Table, frame: pd.DataFrame, item_columns: list[str], options: EffectOptions) -> pd.DataFrame:
    cells = {
        "item": _cells(table, frame, item_columns) if item_columns else (frame.index + 1).astype(str),
        "group": _cells(table, frame, [options.group_column] if options.group_column else []),
        "region": _cells(table, frame, [options.region_column] if options.region_column else []),
    }
    return pd.DataFrame(cells, frame.index)


def _one_below_another(table: Table, frame: pd.DataFrame, wanted: list[str], options: EffectOptions) -> pd.DataFrame:
    if len(options.critical_column) > 1:
        raise InputError(f"With a row a sentence, there is one {option('critical_column')}.")
    conditions = _cells(table, frame, options.condition_column or [table.require(CONDITION)], required=False)
    known = list(conditions.unique())
    for name in wanted:
        if name not in known:
            hint = suggestion(name, known) or f" There are {', '.join(known[:20])}."
            raise InputError(f"{table.name} has no condition {name!r}.{hint}")
    frame = frame[conditions.isin(wanted)]
    text = table.require(REGION_TEXT if options.region_column else STIMULUS, options.text_column)
    return _shared_cells(table, frame, options.item_column or [table.require(ITEM)], options).assign(
        condition=conditions,
        text=cells_as_text(frame[text], required=not options.region_column),
        critical=_cells(table, frame, options.critical_column),
    )


def _side_by_side(table: Table, frame: pd.DataFrame, wanted: list[str], options: EffectOptions) -> pd.DataFrame:
    options.refuse(["text_column"], "to conditions that are columns")
    critical_columns = [[name] for name in options.critical_column] or [[]]
    if len(critical_columns) == 1:
        critical_columns *= len(wanted)
    if len(critical_columns) != len(wanted):
        raise InputError(
            f"Pass one {option('critical_column')}, or one for each of {', '.join(wanted)}, in that order."
        )
    item = table.require(ITEM) if options.region_column and not options.item_column else table.find(ITEM)
    shared = _shared_cells(table, frame, options.item_column or ([item] if item else []), options)
    parts = []
    for condition, own_critical in zip(wanted, critical_columns, strict=True):
        if len(options.critical_column) > 1:
            log.info("The critical word of %s is in %s.", condition, *own_critical)
        texts = cells_as_text(frame[table.column(condition)])
        cells = _cells(table, frame[texts != ""], own_critical)
        parts.append(shared.assign(condition=condition, text=texts, critical=cells)[texts != ""])
    return pd.concat(parts)


def _holds_numbers(rows: pd.DataFrame, options: EffectOptions) -> bool:
    """Whether the critical column gives places. A few numbers among words are words."""
    if not rows.critical.str.fullmatch(r"[0-9]{1,9}(\.0+)?").all():
        options.refuse(["count_from"], "without a column of numbers")
        return False
    if all(number in map(critical.bare, text.split()) for number, text in zip(rows.critical, rows.text, strict=True)):
        raise InputError("The critical column may hold the words' numbers or the words. Mark them as *word* instead.")
    return True


def _stimulus(rows: list[Any], holds_numbers: bool, options: EffectOptions) -> Stimulus:
    texts = [without_judgement(rows[0].text), *(row.text for row in rows[1:])]
    if options.critical_region is not None:
        return critical.by_region([row.region for row in rows], texts, options.critical_region)
    if len(rows) > 1:
        raise InputError(f"It has {len(rows)} rows. {_tell_apart()}")
    if holds_numbers:
        return critical.by_number(texts[0], int(float(rows[0].critical)), options.count_from)
    return critical.by_words(texts[0], rows[0].critical) if options.critical_column else critical.by_marks(texts[0])
