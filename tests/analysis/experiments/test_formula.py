"""SyntaxGym's formulas, against trees whose values are known."""

import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cogformers.analysis.experiments.formula import Formula
from cogformers.errors import InputError

OPERATORS = {"+": operator.add, "-": operator.sub, "<": operator.lt, ">": operator.gt, "=": operator.eq}
OPERATORS |= {"&": operator.and_, "|": operator.or_}


def surprisal(region):
    return int(region.number) * len(region.condition)


def joined(parts, signs):
    def join(left, sign, right, brackets):
        return f"{brackets[0]}{left[0]} {sign}{right[0]}{brackets[1]}", OPERATORS[sign](left[1], right[1])

    return st.builds(join, parts, st.sampled_from(signs), parts, st.sampled_from(["()", "[]"]))


ATOMS = st.integers(0, 5).flatmap(lambda n: st.sampled_from([(str(n), n), (f"({n};%a-b%)", 3 * n)]))
SUMS = st.recursive(ATOMS, lambda parts: joined(parts, "+-"), max_leaves=4)
CLAIMS = st.recursive(joined(SUMS, "<>="), lambda parts: joined(parts, "&|"), max_leaves=4)


@given(CLAIMS)
def test_a_formula_has_the_value_of_its_tree(claim):
    assert Formula(claim[0]).holds(surprisal) == claim[1]


@given(CLAIMS, st.integers(0, 60), st.integers(0, 3), st.text("()[]%;*+-<>=&|.e19a ²\n", max_size=4))
def test_a_damaged_formula_is_refused_or_has_a_truth_value(claim, place, removed, inserted):
    text = claim[0][:place] + inserted + claim[0][place + removed :]
    try:
        formula = Formula(text)
    except InputError as error:
        assert str(error).startswith("The formula")
    else:
        assert formula.holds(lambda region: 1.0) in (True, False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5 - 2 - 1 = 2", True),
        ("1 < 2 | 2 < 1 & 2 < 1", False),
        ("1 = 1.0009 & 1000 = 1000.01", True),
        ("1 = 1.002", False),
        ("1 < 1.00001", False),
        ("1 - 2 > -1.5", True),
        ("1" + " + 1" * 2000 + " = 2001", True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_precedence_and_ties(text, expected):
    assert Formula(text).holds(surprisal) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends too early"),
        ("(1;%a%) + 2", "compares nothing"),
        ("1 < 2 < 3", "a surprisal on each side of <"),
        ("1 & 2", "a comparison on each side of &"),
        ("[1 < 2)", "lacks a ]"),
        ("(1;a) < 2", "not of the form"),
        ("print(1) < 2", "has 'p' where"),
        ("[" * 3000 + "1 < 2" + "]" * 3000, "nested deeper"),
        ("[" * 100_000, "longer than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_formula_is_named(text, message):
    with pytest.raises(InputError, match=message):
        Formula(text)
