"""From a list of words to the text that a model reads, and from its tokens back to the words."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import regex

from ...common.loading import plain_backend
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
_CLOSING = {'"': '"', "'": "'", "„": "“”", "‚": "‘’"}  # for marks whose closing partner could also open
_LEANS_RIGHT = regex.compile(r"[\p{Ps}\p{Pi}¿¡$£`]+")


class Aligned(NamedTuple):
    """A tokenised text. Token t belongs to the words `first[t]` to `last[t]`, which are nearly always one."""

    ids: np.ndarray
    first: np.ndarray
    last: np.ndarray
    after_space: np.ndarray  # whether the token starts a word that has whitespace before it


def join_words(
    words: Sequence[str], separator: str | None = None, leading_space: bool = False
) -> tuple[str, list[tuple[int, int, int]]]:
    """The running text, and for each word that is not blank its index, start and end.

    No space goes before closing punctuation or a clitic, after opening punctuation, or inside an unspaced script.
    """
    normalised = (" ".join(unicodedata.normalize("NFC", visible(word)).split()) for word in words)
    cleaned = [(index, word) for index, word in enumerate(normalised) if word]
    for word in (word for _, word in cleaned if len(word) > MAX_WORD):
        raise InputError(f"The word {word[:30]!r}… is longer than the limit of {MAX_WORD:,} characters.")
    gaps = _gaps([word for _, word in cleaned]) if separator is None else repeat(separator)
    parts, spans, length = list[str](), [], 0
    for (index, word), gap in zip(cleaned, gaps, strict=False):
        if not parts:
            gap = " " if leading_space else ""
        parts.append(gap + word)
        length += len(parts[-1])
        spans.append((index, length - len(word), length))
    return "".join(parts), spans


def _gaps(words: list[str]) -> Iterator[str]:
    """What stands before each word."""
    awaited: list[str] = []  # the marks that would close the open quotations
    lone_marks, opens, previous = words.count("'"), False, " "
    for word in words:
        after_opening, plain = opens, word.isalnum()
        lone_marks -= word == "'"
        if awaited and word in awaited[-1] and len(word) == 1:
            closes, opens = bool(awaited.pop()), False
        elif word == "'" and previous.endswith("s") and lone_marks % 2 == 0:  # the boys ' room
            closes, opens = True, False
        elif word in _CLOSING:
            awaited.append(_CLOSING[word])
            closes, opens = False, True
        else:
            closes, opens = (not plain and bool(kind.fullmatch(word)) for kind in (_LEANS_LEFT, _LEANS_RIGHT))
            if awaited and not plain and sum(map(word.count, awaited[-1])) % 2 and awaited[-1] != "'":
                awaited.pop()
            elif not plain and word[0] in _CLOSING and word[0] != "'" and word.count(word[0]) == 1:
                awaited += [] if regex.search(f"[{_CLOSING[word[0]]}]", word[1:]) else [_CLOSING[word[0]]]
        seam = previous[-1] + word[0]
        unspaced = not seam.isascii() and _UNSPACED.search(seam) and not regex.search(r"\p{Cased_Letter}", seam)
        yield "" if after_opening or closes or unspaced else " "
        previous = word


def check_length(text: str) -> None:
    if len(text.encode(errors="replace")) > MAX_TEXT:
        raise InputError(
            f"The text {text[:30]!r}… is longer than the limit of {MAX_TEXT:,} bytes. Split it into several texts."
        )


def align(
    tokenizer: Any, texts: Sequence[Sequence[str]], separator: str | None = None, leading_space: bool = False
) -> list[Aligned]:
    """Tokenise texts, each a list of words. With `leading_space`, the first word has a space before it too."""
    joined = [join_words(words, separator, leading_space) for words in texts]
    for text, _ in joined:
        check_length(text)
    backend = plain_backend(tokenizer)
    tokenised = [_tokenise(backend, text, spans) for text, spans in joined]
    return [_align(tokens, spans) for tokens, (_, spans) in zip(tokenised, joined, strict=True)]


def _tokenise(backend: Any, text: str, spans: list[tuple[int, int, int]]) -> np.ndarray:
    """[tokens, 3]: each token's id, start and end. A long text goes in passages, each read with words around it."""
    passages = [np.zeros((0, 3), int)]
    for first in range(0, len(spans), PASSAGE_WORDS):
        last = min(first + PASSAGE_WORDS, len(spans)) - 1
        start, stop = spans[first - 1][2] if first else 0, spans[last][2]
        context_start = spans[first - MARGIN_WORDS][1] if first else 0
        context_stop = spans[min(last + MARGIN_WORDS, len(spans) - 1)][2]
        encoding = backend.encode(text[context_start:context_stop], add_special_tokens=False)
        offsets = np.array(encoding.offsets, int).reshape(-1, 2) + context_start
        is_inside = (offsets[:, 0] >= start) & ((offsets[:, 0] < stop) | (last == len(spans) - 1))
        passages.append(np.column_stack([np.array(encoding.ids, int), offsets])[is_inside])
    return np.concatenate(passages)


def _align(tokens: np.ndarray, spans: list[tuple[int, int, int]]) -> Aligned:
    word, starts, ends = np.array(spans, int).reshape(-1, 3).T
    ids, begin, end = tokens.T
    first = np.searchsorted(ends, begin, "right").clip(max=len(word) - 1)  # a token of spaces goes with the next word
    last = np.maximum(np.searchsorted(starts, end) - 1, first)
    has_gap = np.append(False, starts[1:] > ends[:-1])
    starts_word = np.append(False, first[1:] > last[:-1])[: len(first)]
    return Aligned(ids.copy(), word[first], word[last], starts_word & has_gap[first])


def word_initial_tokens(tokenizer: Any) -> list[int]:
    """The tokens that begin with a space."""
    special, vocabulary = set(tokenizer.all_special_ids), tokenizer.get_vocab()
    if inside := getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):  # WordPiece's ##
        return [index for token, index in vocabulary.items() if not token.startswith(inside) and index not in special]
    return [index for token, index in vocabulary.items() if token.startswith(("Ġ", "▁", " "))]
