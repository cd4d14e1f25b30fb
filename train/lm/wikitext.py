"""WikiText, which is stored a paragraph a row and with its tokens apart, as articles in ordinary spelling.

A model that is trained on `1 @,@ 000 years , so` and then scores `1,000 years, so` has never seen that spelling.
"""

import re
from collections.abc import Iterable, Iterator

_TITLE = re.compile(r" = [^=].* = \n?")
_HEADING = re.compile(r"(?:= )+(.*?)(?: =)+")
_RESPELLINGS = [
    (re.compile(r" @([-.,])@ "), r"\1"),
    (re.compile(r'" ([^"]*?) "'), r'"\1"'),
    (re.compile(r"(?<=\d) ([–:]) (?=\d)"), r"\1"),
    (re.compile(r" ([/—]) "), r"\1"),
    (re.compile(r" (?=[.,;:!?%)\]](?!\w)|(?:'(?:s|t|d|m|ll|re|ve)|n't)\b)"), ""),
    (re.compile(r"(?<=s) (?='(?: |$))"), ""),
    (re.compile(r"(?<=[(\[$£]) "), ""),
]


def starts_with_title(lines: Iterable[str]) -> bool:
    """Whether a text starts as WikiText does, with the spaces that it keeps around a line."""
    return bool(_TITLE.fullmatch(next((line for line in lines if line.strip()), "")))


def respelt(line: str) -> str:
    line = line.strip()
    if heading := _HEADING.fullmatch(line):
        line = heading[1]
    for pattern, replacement in _RESPELLINGS:
        line = pattern.sub(replacement, line)
    return line


def articles(lines: Iterable[str]) -> Iterator[str]:
    """Each article, with a line for each heading and paragraph. A title comes after a blank line."""
    article: list[str] = []
    after_blank = True
    for line in lines:
        if after_blank and _TITLE.fullmatch(line) and article:
            yield "\n".join(article)
            article = []
        after_blank = not line.strip()
        if not after_blank:
            article.append(respelt(line))
    if article:
        yield "\n".join(article)
