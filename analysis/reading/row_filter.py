"""Conditions on a table's rows, such as `correct=1`, `list=A|B` or `trial>4`. A condition is data, and is never run."""

import operator
import re

import numpy as np
import pandas as pd

from ...errors import InputError
from ...tabular.cells import cells_as_text, holds_numbers, numbers
from ...tabular.reader import Table

_CONDITION = re.compile(r"(?P<column>.+?)(?P<sign><=|>=|!=|==|=|<|>)(?P<value>.*)", re.DOTALL)
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
SHOWN_VALUES = 8


def meets(condition: str, table: Table, frame: pd.DataFrame, decimal: str | None) -> np.ndarray:
    """Whether each row does. A missing number meets no condition, as in R."""
    parts = _CONDITION.fullmatch(condition)
    if parts is None or re.search(r"[<>=]", parts["value"]):
        raise InputError(
            f"A condition is one column, one of = != < <= > >=, and a value, unlike {condition!r}. "
            "Give several conditions one by one, and alternatives as COLUMN=A|B."
        )
    column = frame[table.column(parts["column"].strip())]
    if parts["sign"] in _ORDER:
        is_met = _ORDER[parts["sign"]](numbers(column, decimal), _number(parts["value"], condition))
    else:
        values = [value.strip() for value in parts["value"].split("|")]
        is_among = np.any([_equals(column, value, decimal) for value in values], axis=0)
        is_met = ~is_among if parts["sign"] == "!=" else is_among
        if parts["sign"] == "!=" and holds_numbers(column, least_share=1):
            is_met = is_met & numbers(column, decimal).notna().to_numpy()
    if not is_met.any():
        raise InputError(f"No row of {table.name} meets the condition {condition!r}.")
    return np.asarray(is_met)


def _number(text: str, condition: str) -> float:
    try:
        return float(text)
    except ValueError as error:
        raise InputError(f"In the condition {condition!r}, {text.strip()!r} is not a number.") from error


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if is_quoted else value


def _equals(column: pd.Series, value: str, decimal: str | None) -> np.ndarray:
    """A value that no row has is refused: mistyped after !=, it would keep the rows that it should drop."""
    cells = cells_as_text(column)
    if re.fullmatch(r"[+-]?\d*\.?\d+", value) and holds_numbers(column, least_share=1):
        is_equal = numbers(column, decimal) == float(value)
        spellings = cells[is_equal].unique()
        if len(spellings) > 1 and float(value) % 1:  # such as the ids 1.1 and 1.10
            raise InputError(
                f"Column {column.name!r} holds both {spellings[0]} and {spellings[1]}. Put quotes around each value "
                f'that you mean, as in "{spellings[0]}".'
            )
    else:
        is_equal = cells == _unquoted(value)
    if not is_equal.any():
        shown = ", ".join(map(repr, cells.unique()[:SHOWN_VALUES]))
        raise InputError(f"Column {column.name!r} never holds {value!r}. Its first values are {shown}.")
    return is_equal.to_numpy()
