import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cogformers.analysis.lm.windows import Sliding


def test_the_worked_example():
    ids = np.array(list(b"abcdef"))
    plan = Sliding(list(b"S"), window=4, stride=2).plan(ids, np.arange(6))
    windows = [(bytes(w.ids.tolist()), bytes(w.targets.tolist()), w.predictions) for w in plan.windows]
    assert windows == [(b"Sabc", b"abcd", slice(0, 4)), (b"bcde", b"ef", slice(4, 6)), (b"def", b"\0", slice(6, 7))]


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 9), st.none() | st.integers(0, 4), st.booleans())
def test_each_token_is_predicted_once_and_from_the_tokens_before_it(tokens, window, stride, context_words, has_start):
    ids = np.arange(1, tokens + 1)
    plan = Sliding([99] * has_start, window, min(stride, window), context_words).plan(ids, ids // 2)
    predicted = {}
    for found in plan.windows:
        assert len(found.ids) <= window
        rows = range(found.predictions.start, found.predictions.stop)
        for row, last_read, target in zip(rows, found.ids[-len(rows) :], found.targets, strict=True):
            assert row not in predicted and (target in (0, last_read + 1) or last_read == 99)
            predicted[row] = target
    assert all(predicted.get(row, token) == token for row, token in zip(plan.prediction_of_token, ids, strict=True))
    assert not has_start or sorted(predicted) == list(range(plan.predictions))


def test_a_word_keeps_all_of_a_context_that_fits_the_window():
    ids = np.arange(1, 21)
    last = Sliding([99], window=16, stride=8, context_words=14).plan(ids, ids).windows[-1]
    assert last.ids.tolist() == [99, *range(6, 21)]
