"""SyntaxGym's formulas, such as `[(5;%ambiguous%) > (5;%plain%)] & [(6;%a%) - (6;%b%) = 0]`.

An atom is a number, or the surprisal of a region in a condition. From the tightest, the operators are `+ -`, then
`< > =`, then `& |`. Each level goes from left to right. A formula is data, and is never run as code.
"""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ...errors import InputError

MAX_LENGTH = 10_000  # characters
MAX_DEPTH = 50
TIE = 1e-4  # bits. Rounding alone can make the same words differ by less.
WHOLE_SENTENCE = "*"

_TOKEN = re.compile(
    r"\s*(?:\(\s*(?P<region>[0-9]{1,9}|\*)\s*;\s*%(?P<condition>[^%]+)%\s*\)"
    r"|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
    r"|(?P<sign>\S))"
)
_CLOSING = {"(": ")", "[": "]"}


class Region(NamedTuple):
    number: str  # or WHOLE_SENTENCE
    condition: str


class _Level(NamedTuple):
    """Operators that bind equally tightly."""

    operators: dict[str, Callable[[Any, Any], Any]]
    takes: type
    gives: type


_LEVELS = (
    _Level({"&": operator.and_, "|": operator.or_}, takes=bool, gives=bool),
    _Level(
        {
            "<": lambda left, right: left < right - TIE,
            ">": lambda left, right: left > right + TIE,
            "=": lambda left, right: abs(left - right) <= 1e-3 + 1e-5 * abs(right),
        },
        takes=float,
        gives=bool,
    ),
    _Level({"+": operator.add, "-": operator.sub}, takes=float, gives=float),
)


class Formula:
    """A claim about the surprisals of an item's regions. A malformed one is refused when it is made."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(f"The formula {text[:40]!r}… is longer than the limit of {MAX_LENGTH:,} characters.")
        self.text = text
        self._steps = _Parser(text).steps
        self.regions = [step for step in self._steps if isinstance(step, Region)]

    def holds(self, surprisal: Callable[[Region], float]) -> bool:
        stack: list[Any] = []
        for step in self._steps:
            if isinstance(step, Region):
                stack.append(surprisal(step))
            elif isinstance(step, float):
                stack.append(step)
            else:
                right = stack.pop()
                stack.append(step(stack.pop(), right))
        return bool(stack.pop())


class _Parser:
    """Recursive descent. `steps` are the atoms and operators in postfix order. A method returns its part's type."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text.rstrip()))[::-1]  # The next one is last.
        self.steps: list[Any] = []
        kind = self._expression(level=0, depth=0)
        if self.tokens:
            self._fail(f"has {self.tokens[-1][0].strip()!r} where it should end")
        if kind is not bool:
            self._fail("compares nothing")

    def _expression(self, level: int, depth: int) -> type:
        if level == len(_LEVELS):
            return self._atom(depth)
        operators, takes, gives = _LEVELS[level]
        kind = self._expression(level + 1, depth)
        while self.tokens and self.tokens[-1]["sign"] in operators:
            sign = self.tokens.pop()["sign"]
            if {kind, self._expression(level + 1, depth)} != {takes}:
                self._fail(f"needs {'a comparison' if takes is bool else 'a surprisal'} on each side of {sign}")
            self.steps.append(operators[sign])
            kind = gives
        return kind

    def _atom(self, depth: int) -> type:
        if not self.tokens:
            self._fail("ends too early")
        token = self.tokens.pop()
        if token["region"]:
            self.steps.append(Region(token["region"].lstrip("0") or "0", token["condition"]))
        elif token["number"]:
            self.steps.append(float(token["number"]))
        elif token["sign"] == "-" and self.tokens and self.tokens[-1]["number"]:
            self.steps.append(-float(self.tokens.pop()["number"]))
        elif token["sign"] in _CLOSING:
            return self._group(_CLOSING[token["sign"]], depth + 1)
        else:
            self._fail(f"has {token['sign']!r} where a number or (REGION;%CONDITION%) should stand")
        return float

    def _group(self, closing: str, depth: int) -> type:
        if depth > MAX_DEPTH:
            self._fail(f"is nested deeper than the limit of {MAX_DEPTH} levels")
        kind = self._expression(0, depth)
        if not self.tokens or self.tokens.pop()["sign"] != closing:
            self._fail(f"lacks a {closing}, or has an atom that is not of the form (REGION;%CONDITION%)")
        return kind

    def _fail(self, problem: str) -> NoReturn:
        shown = self.text if len(self.text) <= 200 else f"{self.text[:200]}…"
        raise InputError(f"The formula {shown!r} {problem}.")
