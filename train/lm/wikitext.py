"""WikiText, which is stored a paragraph a row and with its tokens apart, as articles in ordinary spelling.

A model that is trained on `1 @,@ 000 years , so` and then scores `1,000 years, so` has never seen that spelling.
"""

import re
from collections.abc import Iterable, Iterator

_TITLE = re.compile(r" = [^=].* = \n?")
_HEADING = re.compile(r"(?:= )+(.*?)(?: =)+")
_PADDED = re.compile(r" \S.* \n?")
_OWN_SIGNS = re.compile(r" @[-.,]@ |^ = .* = $", re.MULTILINE)
TELLING_LINES = 50
_RESPELLINGS = [
    (re.compile(r" @([-.,])@ "), r"\1"),
    (re.compile(r'(?<!\S)" ([^"]*?) "(?!\S)'), r'"\1"'),
    (re.compile(r"(?<!s )(?<!\S)' ([^']{1,60}?) '(?!\S)"), r"'\1'"),
    (re.compile(r"(?<=\d) ([–:]) (?=\d)"), r"\1"),
    (re.compile(r" ([/—]) "), r"\1"),
    (re.compile(r" (?=[.,;:!?%)\]](?!\w)|(?:'(?:s|t|d|m|ll|re|ve)|n't)\b(?!'))"), ""),
    (re.compile(r"(?<=s) (?='(?: |$))"), ""),
    (re.compile(r"(?<=[(\[$£]) "), ""),
]
_QUOTED_AFTER_S = re.compile(r"(?<=\b(?:as|is) )' ([^']{1,60}?) '(?!\S)")  # and not a plural's possessive
_INCHES = re.compile(r'(?<=\d) "(?= )')


def is_wikitext(top: list[str]) -> bool:
    """By a text's first lines, which in a shard may start anywhere: each has a space at both ends."""
    lines = [line for line in top[:-1] or top if line.strip()]  # The last may be truncated.
    return bool(lines) and all(map(_PADDED.fullmatch, lines)) and any(map(_OWN_SIGNS.search, lines))


def respelt(line: str) -> str:
    line = line.strip()
    if heading := _HEADING.fullmatch(line):
        line = heading[1]
    if line.count('"') % 2:
        line = _INCHES.sub('"', line, count=1)
    line = _QUOTED_AFTER_S.sub(r"'\1'", line)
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
