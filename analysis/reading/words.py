"""What is known of each word before any model has seen it: its length, its frequency and its place in a sentence."""

from itertools import pairwise

import numpy as np
import pandas as pd
import regex

from ...tabular.cells import visible
from ..lm.word_tables import OMITTED
from ..sentence_ends import has_capitals, sentence_ends, starts_in_lower_case

_PUNCTUATED = regex.compile(r"^\p{P}|\p{P}$")
_CHARACTER = regex.compile(r"\X")  # as a reader counts them


def all_words(texts: list[list[str]]) -> np.ndarray:
    """The words of all the texts in turn."""
    return np.array([word for text in texts for word in text], object)


def as_seen(texts: list[list[str]]) -> list[list[str]]:
    return [[visible(word) for word in text] for text in texts]


def describe_words(texts: list[list[str]], frequencies: np.ndarray) -> pd.DataFrame:
    """A row for each word, indexed as in `all_words`. A blank word has none, so that lags pass over it."""
    words = all_words(texts)
    frame = pd.DataFrame(
        {
            "text": np.repeat(np.arange(len(texts)), [len(text) for text in texts]),
            "length": [len(_CHARACTER.findall(word)) for word in words],
            "frequency": np.where(words == OMITTED, np.nan, frequencies),  # so that no lag crosses an omitted word
            "punctuated": [bool(_PUNCTUATED.search(word)) for word in words],
            "ends": [ends for text in texts for ends in sentence_ends(text)],
        }
    )
    frame = frame[frame.length > 0]
    starts_sentence = frame.groupby("text").ends.shift(fill_value=True)
    sentences = frame.groupby(starts_sentence.cumsum())
    frame["sentence_position"] = sentences.cumcount() + 1
    frame["edge"] = (frame.sentence_position == 1) | (sentences.cumcount(ascending=False) == 0)
    return frame


def may_omit_a_sentence_end(words: list[str]) -> bool:
    """Only one omitted word before a word in lower case, in a text with capitals, surely ends no sentence."""
    after_gaps = [following for word, following in pairwise(words) if word == OMITTED]
    case_tells = has_capitals(words)
    return any(not case_tells or not starts_in_lower_case(word) for word in after_gaps)
