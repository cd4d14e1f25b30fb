"""From a list of words to the text that a model reads, and from its tokens back to the words."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import regex
import tokenizers

from ...common.loading import Tokenizer, plain_backend
from ...errors import InputError
from ...tabular.cells import visible

MAX_WORD = 10_000  # characters
MAX_TEXT = 2_000_000  # bytes of UTF-8, which are the most tokens that it can have
PASSAGE_WORDS = 10_000  # tokenised at once, since a tokenizer takes 750 bytes for each token
MARGIN_WORDS = 50

_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u3000-\u303f\u30fc\uff00-\uff65]"
)
_LEANS_LEFT = regex.compile(
    r"""(?i)[.,;:!?%…،؛؟।\p{Pe}\p{Pf}]["'\p{Po}\p{Pe}\p{Pf}]*|''|n['’]t\p{P}*|['’](s|d|m|ll|re|ve)\p{P}*"""
)
_CLOSING = {'"': '"', "'": "'", "„": "“”", "‚": "‘’"}  # for quotes whose closing partner could also open
_LEANS_RIGHT = regex.compile(r"[\p{Ps}\p{Pi}¿¡$£`]+")


class Aligned(NamedTuple):
    """A tokenised text. Token t belongs to the words `first_word[t]` to `last_word[t]`, which are nearly always one."""

    ids: np.ndarray
    first_word: np.ndarray
    last_word: np.ndarray
    after_space: np.ndarray  # whether the token starts a word that has whitespace before it


class Span(NamedTuple):
    """Where a word stands in the running text."""

    word: int
    start: int
    end: int


def join_words(
    words: Sequence[str], separator: str | None = None, leading_space: bool = False
) -> tuple[str, list[Span]]:
    """The running text, and the span of each word that is not blank.

    No space goes before closing punctuation or a clitic, after opening punctuation, or inside an unspaced script.
    """
    normalised = (" ".join(unicodedata.normalize("NFC", visible(word)).split()) for word in words)
    cleaned = {index: word for index, word in enumerate(normalised) if word}
    for word in cleaned.values():
        if len(word) > MAX_WORD:
            raise InputError(f"The word {word[:30]!r}… is longer than the limit of {MAX_WORD:,} characters.")
    gaps = _gaps(list(cleaned.values())) if separator is None else repeat(separator)
    parts: list[str] = []
    spans = []
    length = 0
    for (index, word), gap in zip(cleaned.items(), gaps, strict=False):
        if not parts:
            gap = " " if leading_space else ""
        parts.append(gap + word)
        length += len(parts[-1])
        spans.append(Span(index, length - len(word), length))
    return "".join(parts), spans


def _gaps(words: list[str]) -> Iterator[str]:
    """What stands before each word."""
    quotations = _Quotations(words)
    previous = " "
    previous_leans_right = False
    for word in words:
        lean = quotations.lean(word, previous)
        is_joined = previous_leans_right or lean.left or is_unspaced(previous[-1] + word[0])
        yield "" if is_joined else " "
        previous = word
        previous_leans_right = lean.right


def is_unspaced(seam: str) -> bool:
    return not seam.isascii() and bool(_UNSPACED.search(seam)) and not regex.search(r"\p{Cased_Letter}", seam)


class _Lean(NamedTuple):
    """Whether a word is written against the one before it, and against the one after it."""

    left: bool = False
    right: bool = False


class _Quotations:
    """Follows the open quotations of a text, since a straight quote leans right to open one and left to close it."""

    def __init__(self, words: list[str]) -> None:
        self.awaited: list[str] = []  # for each open quotation, the quotes that would close it
        self.apostrophes_left = words.count("'")

    def lean(self, word: str, previous: str) -> _Lean:
        if word.isalnum():
            return _Lean()
        self.apostrophes_left -= word == "'"
        if self.awaited and len(word) == 1 and word in self.awaited[-1]:
            self.awaited.pop()
            return _Lean(left=True)
        if word == "'" and previous.endswith("s") and self.apostrophes_left % 2 == 0:  # the boys ' room
            return _Lean(left=True)
        if word in _CLOSING:
            self.awaited.append(_CLOSING[word])
            return _Lean(right=True)
        self._follow_quotes_inside(word)
        return _Lean(left=bool(_LEANS_LEFT.fullmatch(word)), right=bool(_LEANS_RIGHT.fullmatch(word)))

    def _follow_quotes_inside(self, word: str) -> None:
        if self.awaited and self.awaited[-1] != "'" and sum(map(word.count, self.awaited[-1])) % 2:
            self.awaited.pop()
        elif word[0] in _CLOSING and word[0] != "'" and word.count(word[0]) == 1:
            closing = _CLOSING[word[0]]
            if not any(quote in word[1:] for quote in closing):
                self.awaited.append(closing)


def check_length(text: str) -> None:
    if len(text.encode(errors="replace")) > MAX_TEXT:
        raise InputError(
            f"The text {text[:30]!r}… is longer than the limit of {MAX_TEXT:,} bytes. Split it into several texts."
        )


def align(
    tokenizer: Tokenizer, texts: Sequence[Sequence[str]], separator: str | None = None, leading_space: bool = False
) -> list[Aligned]:
    """Tokenise texts, each a list of words. With `leading_space`, the first word has a space before it too."""
    joined = [join_words(words, separator, leading_space) for words in texts]
    for text, _ in joined:
        check_length(text)
    backend = plain_backend(tokenizer)
    tokenised = [_tokenise(backend, text, spans) for text, spans in joined]
    return [_align(tokens, spans) for tokens, (_, spans) in zip(tokenised, joined, strict=True)]


def _tokenise(backend: tokenizers.Tokenizer, text: str, spans: list[Span]) -> np.ndarray:
    """[tokens, 3]: each token's id, start and end. A long text goes in passages, each read with words around it."""
    passages = [np.zeros((0, 3), int)]
    for first in range(0, len(spans), PASSAGE_WORDS):
        last = min(first + PASSAGE_WORDS, len(spans)) - 1
        start = spans[first - 1].end if first else 0
        stop = spans[last].end
        context_start = spans[first - MARGIN_WORDS].start if first else 0
        context_stop = spans[min(last + MARGIN_WORDS, len(spans) - 1)].end
        encoding = backend.encode(text[context_start:context_stop], add_special_tokens=False)
        offsets = np.array(encoding.offsets, int).reshape(-1, 2) + context_start
        is_inside = (offsets[:, 0] >= start) & ((offsets[:, 0] < stop) | (last == len(spans) - 1))
        passages.append(np.column_stack([np.array(encoding.ids, int), offsets])[is_inside])
    return np.concatenate(passages)


def _align(tokens: np.ndarray, spans: list[Span]) -> Aligned:
    word, starts, ends = np.array(spans, int).reshape(-1, 3).T
    ids, begin, end = tokens.T
    first = np.searchsorted(ends, begin, "right").clip(max=len(word) - 1)  # a token of spaces goes with the next word
    last = np.maximum(np.searchsorted(starts, end) - 1, first)
    has_gap = np.append(False, starts[1:] > ends[:-1])
    starts_word = np.append(False, first[1:] > last[:-1])[: len(first)]
    return Aligned(ids.copy(), word[first], word[last], starts_word & has_gap[first])


def word_initial_tokens(tokenizer: Tokenizer) -> list[int]:
    """The tokens that begin with a space."""
    vocabulary = tokenizer.get_vocab()
    continuing = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)  # WordPiece's ##
    if continuing:
        special = set(tokenizer.all_special_ids)
        return [
            index for token, index in vocabulary.items() if not token.startswith(continuing) and index not in special
        ]
    return [index for token, index in vocabulary.items() if token.startswith(("Ġ", "▁", " "))]
