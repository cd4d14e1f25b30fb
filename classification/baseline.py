"""What a classifier has to beat: TF-IDF with a linear SVM."""

import warnings

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC

# Each character of a script without spaces (Thai, Lao, Chinese, Japanese), a word, or any other sign.
TERM = r"[\u0e00-\u0eff\u2e80-\u9fff]|[^\W\u0e00-\u0eff\u2e80-\u9fff]+|\S"
MOST_WEIGHTS = 20_000_000  # terms times classes
ROWS_FOR_WORD_PAIRS = 1000  # With fewer, pairs of words are mostly noise.


class Baseline:
    """
    Args:
        texts: a column of texts, or two for pairs.
        targets: class indices or, for multi-label data, rows of 0 and 1.
        longest_phrase: in words. By default 2, or 1 for a small table.
        c: the SVM's C.
    """

    def __init__(
        self, texts: pd.DataFrame, targets: np.ndarray, longest_phrase: int | None = None, c: float = 1.0
    ) -> None:
        self.longest_phrase = longest_phrase or (2 if len(texts) > ROWS_FOR_WORD_PAIRS else 1)
        classes = targets.shape[1] if targets.ndim == 2 else targets.max() + 1
        self.words = TfidfVectorizer(token_pattern=TERM, ngram_range=(1, self.longest_phrase)).build_analyzer()
        self.vectorizer = TfidfVectorizer(
            analyzer=self._terms, sublinear_tf=True, max_features=MOST_WEIGHTS // int(classes)
        )
        with warnings.catch_warnings(action="ignore"):  # of a label that a small table's rows all lack
            self.svm = OneVsRestClassifier(LinearSVC(C=c, random_state=0))
            self.svm.fit(self.vectorizer.fit_transform(texts.itertuples(index=False)), targets)

    def _terms(self, row: tuple[str, ...]) -> list[str]:
        """A word in a pair's second text is another term than in its first."""
        first, *second = row
        return self.words(first) + [f"\t{term}" for text in second for term in self.words(text)] or [""]

    def are_right(self, texts: pd.DataFrame, targets: np.ndarray) -> np.ndarray:
        """For each row, whether all its labels are found."""
        predicted = self.svm.predict(self.vectorizer.transform(texts.itertuples(index=False)))
        return (predicted == targets).reshape(len(targets), -1).all(1)


def cross_validated(texts: pd.DataFrame, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """For each row, whether the baseline of the other folds gets it right."""
    are_right = np.zeros(len(texts), bool)
    for fold in np.unique(folds):
        held_out = folds == fold
        if not held_out.all():
            baseline = Baseline(texts[~held_out], targets[~held_out])
            are_right[held_out] = baseline.are_right(texts[held_out], targets[held_out])
    return are_right
