"""A language model's training text: streamed from its sources, tokenised, and packed into blocks on disk."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ...common.files import digest, is_on_hub, open_text, read_lines, require_text
from ...common.loading import END_OF_TEXT, plain_backend
from ...common.messages import log
from ...errors import InputError
from ...head_loss import IGNORED
from ...tabular.cells import as_text
from ...tabular.reader import Table, text_or_table
from ..options import LMOptions
from ..sources import files_in, hub_splits, split_of
from . import wikitext

TEXT_COLUMNS = ("text", "content", "sentence", "document", "body")
PIECE = 2**16  # characters read and tokenised at once
LONGEST_PIECE = 4 * PIECE
TOKENIZER_SAMPLE = 100_000_000  # characters
_WRAP = re.compile(r"(?<=\S)[ \t]*\n[ \t]*(?=\S)")
_LAST_WORD = re.compile(r"\s+\S+\s*\Z")

Piece = tuple[str, bool]  # some text, and whether a document ends with it


@dataclass
class Corpus:
    """Documents: each text file is one, and so is each row of a table or a Hub data set."""

    sources: list[Any]  # paths and datasets.Dataset objects
    options: LMOptions
    has_wikitext: bool = False  # known once it has been read

    def pieces(self) -> Iterator[Piece]:
        """The text, in which `<|endoftext|>` also ends a document."""
        at_start = True  # of a document
        for text, ends in self._pieces_as_stored():
            *finished, rest = text.split(END_OF_TEXT)
            for part, is_last in (*((part, True) for part in finished), (rest, ends)):
                part = part.lstrip() if at_start else part
                part = part.rstrip() if is_last else part
                if part or not at_start:
                    yield part, is_last
                    at_start = is_last

    def _pieces_as_stored(self) -> Iterator[Piece]:
        for source in self.sources:
            rows = self._rows(source)
            if rows is None:
                with open_text(source, self.options.encoding) as file:
                    top = file.read(1000).split("\n")
            else:
                top = list(islice(rows, 3))
                rows = chain(top, rows)
            if wikitext.starts_with_title(top) and not self.options.verbatim:
                self.has_wikitext = True
                lines = read_lines(source, self.options.encoding) if rows is None else rows
                yield from ((article, True) for article in wikitext.articles(lines))
            elif rows is None:
                yield from self._file(source)
            else:
                yield from ((row.strip(), True) for row in rows if row.strip())

    def _rows(self, source: Any) -> Iterator[str] | None:
        """The texts of a table or a Hub data set, or None for a text file."""
        needs = [self.options.text_column] if self.options.text_column else TEXT_COLUMNS
        if not isinstance(source, Path):
            tables = (Table(rows, needs, self.options) for rows in source.to_pandas(batched=True))
            return chain.from_iterable(map(self._texts, tables))
        table = text_or_table(source, needs, self.options)
        return None if table is None else self._texts(table)

    def _texts(self, table: Table) -> Iterator[str]:
        index = table.columns.index(table.require(self.options.text_column, TEXT_COLUMNS, "--text-column"))
        return (as_text(row[index]) for row in table.rows())

    def is_table(self, source: Any) -> bool:
        return self._rows(source) is not None

    def _file(self, path: Path) -> Iterator[Piece]:
        """A file in pieces. They are cut where a word ends, so that they tokenise as the whole would."""
        with open_text(path, self.options.encoding) as file:
            text = require_text(file.read(PIECE), path).removeprefix("\ufeff").lstrip()
            while more := require_text(file.read(PIECE), path):
                text = self._unwrapped(text + more)
                cut = _last_word_start(text, len(text))
                yield text[:cut], False
                text = text[cut:]
            if text:
                yield self._unwrapped(text).rstrip(), True

    def _unwrapped(self, text: str) -> str:
        return _WRAP.sub(" ", text) if self.options.unwrap else text

    def sample(self) -> Iterator[str]:
        """The text that a tokenizer is trained on."""
        size = 0
        for text, _ in _short(self.pieces()):
            yield text
            if (size := size + len(text)) > TOKENIZER_SAMPLE:
                return

    def digest(self, split: str) -> str:
        start = next((text for text, _ in self.pieces() if text.strip()), None)
        if start is None:
            raise InputError(f"The {split} data holds no text.")
        log.info("The %s text starts: %r.", split, start[:60])
        if self.has_wikitext:
            log.info("It is WikiText, so each article is a document, in ordinary spelling.")
        return digest(self.pieces())

    def blocks(self, tokenizer: Any, length: int) -> Iterator[dict[str, np.ndarray]]:
        """Blocks of `length` tokens, with the end token after each document. The last block may be shorter."""
        pieces, tokens = _short(self.pieces()), []
        backend = plain_backend(tokenizer)
        while batch := list(_take(pieces, 16 * PIECE)):
            encodings = backend.encode_batch_fast([text for text, _ in batch], add_special_tokens=False)
            for encoding, (_, ends) in zip(encodings, batch, strict=True):
                tokens += encoding.ids + [end_token(tokenizer)] * ends
            whole = len(tokens) // length * length
            yield from ({"input_ids": block} for block in np.array(tokens[:whole], np.int32).reshape(-1, length))
            del tokens[:whole]
        if len(tokens) > 1:
            yield {"input_ids": np.array(tokens, np.int32)}

    def packed(self, tokenizer: Any, length: int, cache: Path, fingerprint: str) -> Any:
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


def _last_word_start(text: str, end: int) -> int:
    """Where to cut a text at about `end`: before a space, if there is one near."""
    last_word = _LAST_WORD.search(text, max(0, end - 1000), end)
    return last_word.start() if last_word else end


def _short(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """The same text, with a long row in several pieces. A tokenizer needs a hundred times the memory of its input."""
    for text, ends in pieces:
        while len(text) > LONGEST_PIECE:
            cut = _last_word_start(text, LONGEST_PIECE)
            yield text[:cut], False
            text = text[cut:]
        yield text, ends


def _take(pieces: Iterator[Piece], characters: int) -> Iterator[Piece]:
    for piece in islice(pieces, 10_000):
        yield piece
        if (characters := characters - len(piece[0])) <= 0:
            return


def end_token(tokenizer: Any) -> int:
    token = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if token is None:
        raise InputError("The tokenizer has no end-of-text token to put between documents.")
    return token


def _files_by_split(path: Path, given_as: str) -> list[tuple[str, Path]]:
    """The files of a path, each with its split. In a folder that mixes splits, held-out files keep their own."""
    files = files_in(path)
    named = [split_of(file, path) if path.is_dir() else None for file in files]
    if len(set(named)) == 1:
        return [(given_as, file) for file in files]
    unnamed = "train" if given_as == "train" or "validation" in named else given_as
    return [(split or unnamed, file) for split, file in zip(named, files, strict=True)]


def open_corpora(data: Sequence[str], validation: Sequence[str], options: LMOptions) -> dict[str, Corpus]:
    """The corpora `train` and, if the user or a Hub data set gives one, `validation`."""
    sources: dict[str, list[Any]] = {"train": [], "validation": []}
    for split, names in (("train", data), ("validation", validation)):
        for name in names:
            if not is_on_hub(name, needs_owner=True):
                for own_split, file in _files_by_split(Path(name), split):
                    if own_split == split or (own_split == "validation" and not validation):
                        sources[own_split].append(file)
                continue
            splits = hub_splits(name, options.data_config)
            if split not in splits and name in data:
                raise InputError(f"{name} has no validation split. Leave out --validation to hold some of it out.")
            sources[split].append(splits.get(split, splits["train"]))
            if split == "train" and not validation and "validation" in splits:
                sources["validation"].append(splits["validation"])
    held_out = {source.resolve() for source in sources["validation"] if isinstance(source, Path)}
    rest = [source for source in sources["train"] if not isinstance(source, Path) or source.resolve() not in held_out]
    sources["train"] = rest or sources["train"]  # a validation file may lie inside the training folder
    corpora = {split: Corpus(found, options) for split, found in sources.items() if found}
    _refuse_idle_options(Corpus([*sources["train"], *sources["validation"]], options))
    for split, corpus in corpora.items():
        shown = [str(source) if isinstance(source, Path) else "a Hub data set" for source in corpus.sources]
        log.info("Reading %s%s as the %s text.", ", ".join(shown[:3]), " …" * (len(shown) > 3), split)
    return corpora


def _refuse_idle_options(everything: Corpus) -> None:
    options, sources = everything.options, everything.sources
    options.check_formats(sources)
    if all(isinstance(source, Path) for source in sources):
        options.refuse(["data_config"], "without a Hub data set")
    if options.unwrap and all(map(everything.is_table, sources)):
        options.refuse(["unwrap"], "to tables")
    if options.text_column and not any(map(everything.is_table, sources)):
        options.refuse(["text_column"], "to text files")


def collate_blocks(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """A batch of blocks. Attention is causal, so padding on the right needs no mask."""
    labels = pad_sequence([torch.tensor(row["input_ids"], dtype=torch.long) for row in rows], True, IGNORED)
    return {"input_ids": labels.clamp(min=0), "labels": labels}
