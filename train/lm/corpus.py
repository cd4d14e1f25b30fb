"""A language model's training text: streamed from its sources, tokenised, and packed into blocks on disk."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ...common.files import digest, open_text, read_lines, require_text
from ...common.loading import END_OF_TEXT, Tokenizer, end_token, plain_backend
from ...common.messages import log
from ...errors import InputError, option
from ...modeling_common import IGNORED
from ...tabular.cells import as_text
from ...tabular.column_names import DOCUMENT
from ...tabular.reader import Table, table_of
from ...tabular.texts import table_if_any
from . import wikitext
from .options import LMOptions

# In characters.
PIECE = 2**16  # read from a file at once
LONGEST_PIECE = 4 * PIECE  # A tokenizer needs a hundred times the memory of its input.
TOKENISED_AT_ONCE = 16 * PIECE
TOKENIZER_SAMPLE = 100_000_000
LONGEST_ROW = 10_000  # A longer document counts as its lines when rows are counted …
LONGEST_LINE = 2000  # … and a longer line as several.

_WRAP = re.compile(r"(?<=\S)[ \t]*\n[ \t]*(?=\S)")
_LAST_WORD = re.compile(r"\s+\S+\s*\Z")
_LINE = re.compile(rf"\s*(?:.{{1,{LONGEST_LINE}}}(?<=\S)(?=\s|$)|.{{1,{LONGEST_LINE}}})")

TextSource = Any  # a Path or a datasets.Dataset


class Piece(NamedTuple):
    text: str
    ends_document: bool


@dataclass
class Corpus:
    """Documents: each text file is one, and so is each row of a table or a Hub data set."""

    sources: list[TextSource]
    options: LMOptions
    kinds_read: set[str] = field(default_factory=set)  # of "text file", "table" and "wikitext"

    def pieces(self) -> Iterator[Piece]:
        """The text, in which `<|endoftext|>` also ends a document. Documents are stripped, and none is empty."""
        starts_document = True
        for stored in self._pieces_as_stored():
            *finished, rest = stored.text.split(END_OF_TEXT)
            for text, ends_document in (*(Piece(text, True) for text in finished), Piece(rest, stored.ends_document)):
                if starts_document:
                    text = text.lstrip()
                if ends_document:
                    text = text.rstrip()
                if text or not starts_document:
                    yield Piece(text, ends_document)
                    starts_document = ends_document

    def has_table(self) -> bool:
        return any(self._rows(source) is not None for source in self.sources)

    def digest(self, split: str) -> str:
        start = next((piece.text for piece in self.pieces() if piece.text.strip()), None)
        if start is None:
            raise InputError(f"The {split} data holds no text.")
        log.info("The %s text starts: %r.", split, start[:60])
        hashed = digest(self.pieces())
        if "wikitext" in self.kinds_read and not self.options.verbatim:
            log.info("WikiText is read as articles in ordinary spelling, unless you pass %s.", option("verbatim", True))
        return hashed

    def sample(self) -> Iterator[str]:
        """The text that a tokenizer is trained on."""
        size = 0
        for piece in _short(self.pieces()):
            yield piece.text
            size += len(piece.text)
            if size > TOKENIZER_SAMPLE:
                return

    def sample_rows(self) -> Iterator[str]:
        """The same text in the rows over which a token's rarity is counted."""
        for text in self.sample():
            is_row = len(text) <= LONGEST_ROW and (len(self.sources) > 1 or "text file" not in self.kinds_read)
            yield from [text] if is_row else _LINE.findall(text)

    def blocks(self, tokenizer: Tokenizer, length: int) -> Iterator[dict[str, np.ndarray]]:
        """Blocks of `length` tokens, with the end token after each document. The last block may be shorter."""
        backend = plain_backend(tokenizer)
        separator = separator_token(tokenizer)
        pieces = _short(self.pieces())
        tokens: list[int] = []
        while batch := list(_take(pieces, TOKENISED_AT_ONCE)):
            encodings = backend.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
            for encoding, piece in zip(encodings, batch, strict=True):
                tokens += encoding.ids
                if piece.ends_document:
                    tokens.append(separator)
            in_full_blocks = len(tokens) // length * length
            for block in np.array(tokens[:in_full_blocks], np.int32).reshape(-1, length):
                yield {"input_ids": block}
            del tokens[:in_full_blocks]
        if len(tokens) > 1:
            yield {"input_ids": np.array(tokens, np.int32)}

    def packed(self, tokenizer: Tokenizer, length: int, cache: Path, fingerprint: str) -> Any:
        """The blocks as a `datasets.Dataset`, mapped from a cache on disk."""
        import datasets

        try:
            return datasets.Dataset.from_generator(
                lambda: self.blocks(tokenizer, length),
                datasets.Features({"input_ids": datasets.List(datasets.Value("int32"))}),
                cache_dir=str(cache),
                fingerprint=fingerprint,
            ).with_format("numpy")
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None

    def _pieces_as_stored(self) -> Iterator[Piece]:
        for source in self.sources:
            rows = self._rows(source)
            if rows is None:
                with open_text(source, self.options.encoding) as file:
                    top = file.read(PIECE).split("\n")[: wikitext.TELLING_LINES]
            else:
                top = list(islice(rows, wikitext.TELLING_LINES))
                rows = chain(top, rows)
            is_wikitext = wikitext.is_wikitext(top)
            if is_wikitext:
                self.kinds_read.add("wikitext")

            if is_wikitext and not self.options.verbatim:
                lines = read_lines(source, self.options.encoding) if rows is None else rows
                yield from (Piece(article, True) for article in wikitext.articles(lines))
            elif rows is None:
                self.kinds_read.add("text file")
                yield from self._file(source)
            else:
                self.kinds_read.add("table")
                yield from (Piece(row.strip(), True) for row in rows if row.strip())

    def _rows(self, source: TextSource) -> Iterator[str] | None:
        """The texts of a table or a Hub data set, or None for a text file."""
        if not isinstance(source, Path):
            return chain.from_iterable(self._texts(table_of(rows)) for rows in source.to_pandas(batched=True))
        table = table_if_any(source, DOCUMENT.candidates(self.options.text_column), self.options)
        return None if table is None else self._texts(table)

    def _texts(self, table: Table) -> Iterator[str]:
        index = table.columns.index(table.require(DOCUMENT, self.options.text_column))
        return (as_text(row[index]) for row in table.rows())

    def _file(self, path: Path) -> Iterator[Piece]:
        """A file in pieces. They end where a word does, so that they tokenise as the whole would."""
        with open_text(path, self.options.encoding) as file:
            text = require_text(file.read(PIECE), path).removeprefix("\ufeff").lstrip()
            while more := require_text(file.read(PIECE), path):
                text = self._unwrapped(text + more)
                end = _last_word_start(text, len(text))
                yield Piece(text[:end], False)
                text = text[end:]
            if text:
                yield Piece(self._unwrapped(text).rstrip(), True)

    def _unwrapped(self, text: str) -> str:
        return _WRAP.sub(" ", text) if self.options.unwrap else text


def _last_word_start(text: str, end: int) -> int:
    """Where to split a text at about `end`: before a space, if there is one near."""
    last_word = _LAST_WORD.search(text, max(0, end - 1000), end)
    return last_word.start() if last_word else end


def _short(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """The same text, with a long row in several pieces."""
    for text, ends_document in pieces:
        while len(text) > LONGEST_PIECE:
            end = _last_word_start(text, LONGEST_PIECE)
            yield Piece(text[:end], False)
            text = text[end:]
        yield Piece(text, ends_document)


def _take(pieces: Iterator[Piece], characters: int) -> Iterator[Piece]:
    for piece in islice(pieces, 10_000):
        yield piece
        characters -= len(piece.text)
        if characters <= 0:
            return


def separator_token(tokenizer: Tokenizer) -> int:
    token = end_token(tokenizer)
    if token is None:
        raise InputError("The tokenizer has no end-of-text token to put between documents.")
    return token


def collate_blocks(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """A batch of blocks. Attention is causal, so padding on the right needs no mask."""
    blocks = [torch.tensor(row["input_ids"], dtype=torch.long) for row in rows]
    labels = pad_sequence(blocks, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "labels": labels}
