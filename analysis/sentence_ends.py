"""Where the sentences of a text end."""

from itertools import pairwise

import regex

_FINAL_MARK = regex.compile(r"""[.!?。！？]["'\p{Pe}\p{Pf}]*$""")
_ABBREVIATION = regex.compile(r"\p{P}*(Mr|Mrs|Ms|Dr|St|Prof|(?!I)\p{Lu}|(\p{L}\.)+\p{L})\.")  # a title, J., U.S., e.g.
_LOWER_CASE = regex.compile(r"\p{P}*\p{Ll}")


def has_capitals(words: list[str]) -> bool:
    return any(word != word.lower() for word in words)


def starts_in_lower_case(word: str) -> bool:
    return bool(_LOWER_CASE.match(word))


def sentence_ends(words: list[str]) -> list[bool]:
    """Whether each word ends a sentence. In a text with capitals, the next must not start in lower case."""
    case_tells = has_capitals(words)
    ends = []
    for word, following in pairwise([*words, ""]):
        has_final_mark = bool(_FINAL_MARK.search(word)) and not _ABBREVIATION.fullmatch(word)
        goes_on = case_tells and starts_in_lower_case(following)
        ends.append(has_final_mark and not goes_on)
    return ends
