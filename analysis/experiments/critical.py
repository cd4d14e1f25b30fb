"""Finding a sentence's critical words. What is absent or ambiguous is refused, since one word off loses an effect."""

import unicodedata
from itertools import groupby
from typing import NamedTuple

import regex

from ...errors import InputError, option
from .sentences import Words, words_of

_AT_THE_EDGES = regex.compile(r"^\p{P}+|\p{P}+$")


class Stimulus(NamedTuple):
    words: Words
    critical: slice

    @property
    def critical_words(self) -> str:
        return " ".join(self.words[self.critical])


def bare(word: str) -> str:
    """A word without its case, its kind of apostrophe and the punctuation around it."""
    plain = unicodedata.normalize("NFC", word).casefold().replace("’", "'")
    return _AT_THE_EDGES.sub("", plain) or plain


def by_marks(sentence: str) -> Stimulus:
    """`The old man *the boats*.`"""
    parts = sentence.split("*")
    if len(parts) == 1:
        remedy = f"Mark it as *word*, or pass {option('critical_column')}."
        raise InputError(f"{sentence!r} has no critical word. {remedy}")
    if len(parts) != 3 or not words_of(parts[1]):
        raise InputError(f"{sentence!r} must have one span between two asterisks.")
    before, marked, after = parts
    words = words_of(before + marked + after)
    stop = len(words_of(before + marked))
    stimulus = Stimulus(words, slice(stop - len(words_of(marked)), stop))
    if list(map(bare, words[stimulus.critical])) != list(map(bare, words_of(marked))):
        raise InputError(f"{sentence!r} marks a part of a word. Mark whole words.")
    return stimulus


def by_number(sentence: str, number: int, count_from: int) -> Stimulus:
    words = _unmarked_words(sentence)
    index = number - count_from
    if not 0 <= index < len(words):
        remedy = f" If the first word is 0, pass {option('count_from', 0)}." if index < 0 else ""
        raise InputError(f"{sentence!r} has no word {number}.{remedy}")
    return Stimulus(words, slice(index, index + 1))


def by_words(sentence: str, phrase: str) -> Stimulus:
    words = _unmarked_words(sentence)
    wanted = list(map(bare, words_of(phrase)))
    spans = [slice(start, start + len(wanted)) for start in range(len(words))]
    found = [span for span in spans if list(map(bare, words[span])) == wanted]
    if not found:
        raise InputError(f"{sentence!r} does not have its critical word, {phrase!r}.")
    if len(found) > 1:
        raise InputError(f"{sentence!r} has {phrase!r} {len(found)} times. Give numbers, or mark the word as *word*.")
    return Stimulus(words, found[0])


def by_region(regions: list[str], texts: list[str], critical: str) -> Stimulus:
    """Given the name and the text of each of a sentence's rows."""
    _check_regions(regions, texts)
    region_of_word = [region for region, text in zip(regions, texts, strict=True) for _ in words_of(text)]
    places = [place for place, region in enumerate(region_of_word) if region == critical]
    if not places:
        raise InputError(f"It has no words in region {critical!r}. Its regions are {', '.join(regions)}.")
    return Stimulus(_unmarked_words(" ".join(texts)), slice(places[0], places[-1] + 1))


def _check_regions(regions: list[str], texts: list[str]) -> None:
    runs = [region for region, _ in groupby(regions)]
    numbers = [int(digits) for region in runs for digits in regex.findall(r"^\D*([0-9]{1,9})$", region)]
    is_numbered = len(numbers) == len(runs) and len({region.rstrip("0123456789") for region in runs}) == 1
    if len(set(runs)) < len(runs) or (is_numbered and numbers != sorted(numbers)):
        raise InputError(f"Its regions stand in the order {', '.join(runs)}. Put its rows in the sentence's order.")
    for text in {"NA", "#N/A"} & set(texts):
        raise InputError(f"A region holds {text}, which a model would read as a word. Leave an empty region blank.")


def _unmarked_words(sentence: str) -> Words:
    if "*" in sentence:
        raise InputError(f"{sentence!r} has an asterisk, although a column says where the critical word is.")
    return words_of(sentence)
