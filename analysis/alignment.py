"""From a list of words to the text that a model reads, and from its tokens back to the words."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import regex

from ..errors import InputError
from ..loading import plain_backend

MAX_WORD = 10_000  # characters

_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u3000-\u303f\u30fc\uff00-\uff65]"
)
_LEANS_LEFT = regex.compile(
    r"""(?i)[.,;:!?%…،؛؟।\p{Pe}\p{Pf}]["'\p{Po}\p{Pe}\p{Pf}]*|''|n['’]t\p{P}*|['’](s|d|m|ll|re|ve)\p{P}*"""
)
_LEANS_RIGHT = regex.compile(r"[\p{Ps}\p{Pi}¿¡$£`]+")


class Aligned(NamedTuple):
    """A tokenised text. Token t belongs to the words `first[t]` to `last[t]`, which are nearly always one."""

    ids: np.ndarray
    first: np.ndarray
    last: np.ndarray
    after_space: np.ndarray  # whether the token starts a word that has whitespace before it


def join_words(words: Sequence[str], separator: str | None = None) -> tuple[str, list[tuple[int, int, int]]]:
    """The running text, and for each word that is not blank its index, start and end.

    No space goes before closing punctuation or a clitic, after opening punctuation, or inside an unspaced script.
    """
    parts: list[str] = []
    spans, length, leans_right, open_quotes = [], 0, True, set[str]()
    for index, raw in enumerate(words):
        if not (word := " ".join(unicodedata.normalize("NFC", raw).split())):
            continue
        if len(word) > MAX_WORD:
            raise InputError(f"The word {word[:30]!r}… is longer than the limit of {MAX_WORD:,} characters.")
        straight_quote = word in ('"', "'")
        closes = word in open_quotes if straight_quote else not word.isalnum() and _LEANS_LEFT.fullmatch(word)
        if word == "'" and parts and parts[-1].endswith("s"):  # the boys ' room
            closes = True
        unspaced = parts and not word.isascii() and _UNSPACED.match(word) and _UNSPACED.match(parts[-1][-1])
        gap = (
            ""
            if not parts
            else separator
            if separator is not None
            else ""
            if leans_right or closes or unspaced
            else " "
        )
        parts += [gap, word]
        spans.append((index, length + len(gap), length := length + len(gap) + len(word)))
        if straight_quote:
            open_quotes = open_quotes - {word} if closes else open_quotes | {word}
        elif word.count('"') % 2:
            open_quotes ^= {'"'}
        leans_right = not closes if straight_quote else not word.isalnum() and bool(_LEANS_RIGHT.fullmatch(word))
    return "".join(parts), spans


def align(tokenizer: Any, texts: Sequence[Sequence[str]], separator: str | None = None) -> list[Aligned]:
    joined = [join_words(words, separator) for words in texts]
    backend = plain_backend(tokenizer)
    encodings = backend.encode_batch([text for text, _ in joined], add_special_tokens=False)
    return [_align(encoding, spans) for encoding, (_, spans) in zip(encodings, joined, strict=True)]


def _align(encoding: Any, spans: list[tuple[int, int, int]]) -> Aligned:
    word, starts, ends = np.array(spans, int).reshape(-1, 3).T
    begin, end = np.array(encoding.offsets, int).reshape(-1, 2).T
    first = np.searchsorted(ends, begin, "right").clip(max=len(word) - 1)  # a token of spaces goes with the next word
    last = np.maximum(np.searchsorted(starts, end) - 1, first)
    has_gap = np.append(False, starts[1:] > ends[:-1])
    starts_word = np.append(False, first[1:] > last[:-1])[: len(first)]
    return Aligned(np.array(encoding.ids, int), word[first], word[last], starts_word & has_gap[first])


def word_initial_tokens(tokenizer: Any) -> list[int]:
    """The tokens that begin with a space."""
    special, vocabulary = set(tokenizer.all_special_ids), tokenizer.get_vocab()
    if inside := getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):  # WordPiece's ##
        return [index for token, index in vocabulary.items() if not token.startswith(inside) and index not in special]
    return [index for token, index in vocabulary.items() if token.startswith(("Ġ", "▁", " "))]
