"""Where the sentences of a text end."""

from itertools import zip_longest

import regex

_FINAL_MARK = regex.compile(r"""[.!?。！？]["'\p{Pe}\p{Pf}]*$""")
_ABBREVIATION = regex.compile(r"\p{P}*(Mr|Mrs|Ms|Dr|St|Prof|vs|cf|Fig|(?!I)\p{Lu}|(\p{L}\.)+\p{L})\.")  # J., U.S.
_CLOSING = regex.compile(r"[\p{Pe}\p{Pf}]*")  # or a blank
_LOWER_CASE = regex.compile(r"\p{P}*\p{Ll}")


def has_capitals(words: list[str]) -> bool:
    return any(word != word.lower() for word in words)


def starts_in_lower_case(word: str) -> bool:
    return bool(_LOWER_CASE.match(word))


def sentence_ends(words: list[str]) -> list[bool]:
    """Whether each word ends a sentence. In a text with capitals, the next must not start in lower case.

    A closing quote or bracket that is a word of its own belongs to the sentence before it.
    """
    case_tells = has_capitals(words)
    ends = []
    is_in_quotes = False
    awaits_closing = False
    for word, following in zip_longest(words, words[1:]):
        is_in_quotes ^= word.count('"') % 2 == 1
        has_final_mark = awaits_closing or (bool(_FINAL_MARK.search(word)) and not _ABBREVIATION.fullmatch(word))
        closing_follows = following is not None and (
            _CLOSING.fullmatch(following) or (is_in_quotes and following == '"')
        )
        awaits_closing = has_final_mark and bool(closing_follows)
        goes_on = awaits_closing or (case_tells and starts_in_lower_case(following or ""))
        ends.append(has_final_mark and not goes_on)
    return ends
