"""Opening input, and writing output that appears whole or not at all."""

import codecs
import gzip
import hashlib
import json
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..errors import InputError, option

MAX_LINE = 10_000_000  # characters
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".py", ".model", ".jinja")
_MODEL_TEXTS = ("README.md", "vocab.txt", "merges.txt")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAME = re.compile(r"\.(txt|md|csv|tsv|jsonl?|ndjson|parquet|xlsx?|gz|ya?ml|pt)$", re.IGNORECASE)


def suffix(path: Path) -> str:
    """The suffix that gives the format: `.csv` for `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_file(path: str | Path) -> Path:
    if not Path(path).is_file():
        raise InputError(f"{path} is a folder, not a file." if Path(path).is_dir() else f"There is no file {path}.")
    return Path(path)


def is_on_hub(name: str | Path, needs_owner: bool = False) -> bool:
    """Whether a name that may be local or on the Hub is the latter. A missing path is an error."""
    if Path(name).exists():
        return False
    owner, slash, _ = str(name).partition("/")
    is_in_a_folder = bool(slash) and Path(owner).exists()
    lacks_owner = needs_owner and not slash
    if _FILE_NAME.search(str(name)) or is_in_a_folder or lacks_owner or not _HUB_NAME.fullmatch(str(name)):
        raise InputError(f"There is no file or folder {name}.")
    return True


@contextmanager
def open_text(path: Path, encoding: str | None = None, newline: str | None = None) -> Iterator[IO[str]]:
    """A text file, gzipped or not. By default it is UTF-8, or what its byte-order mark says."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if encoding and encoding.lower() in ("utf-8", "utf8"):
        encoding = "utf-8-sig"
    try:
        if encoding is None:
            with opener(path, "rb") as file:
                encoding = json.detect_encoding(file.read(4))
        with opener(path, "rt", encoding=encoding, newline=newline) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {str(encoding).removesuffix('-sig').upper()} text. Name its encoding, "
            f"as in {option('encoding', 'cp1252')}."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from error


def has_utf8_mark(path: Path) -> bool:
    with open_text(path, "latin-1") as file:
        return file.read(3).encode("latin-1") == codecs.BOM_UTF8


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Each line, with any kind of line ending read as \\n."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise InputError(f"Line {number} of {path} is longer than the limit of {MAX_LINE:,} characters.")
            yield require_text(line if number > 1 else line.removeprefix("\ufeff"), path)  # UTF-16LE keeps its mark


def require_text(text: str, path: Path) -> str:
    if "\0" in text:
        remedy = option("encoding", "utf-16-le")
        raise InputError(f"{path} holds NUL characters, so it is binary or UTF-16. For the latter, pass {remedy}.")
    return text


def check_output(output: str | Path | None, inputs: Iterable[str | Path | None]) -> None:
    """Refuse an output file that is a folder or one of the inputs, or that cannot be written."""
    if output is None:
        return
    if Path(output).is_dir():
        raise InputError(f"{output} is a folder. Name a file to write.")
    if Path(output).exists() and any(path and Path(path).exists() and Path(path).samefile(output) for path in inputs):
        raise InputError(f"{output} is an input of this command. Write to another file.")
    if Path(output).exists() and not Path(output).is_file():  # a pipe or a device
        return
    folder = next(parent for parent in Path(output).resolve().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from error


def model_files(*names: str | Path | None) -> list[Path]:
    """The files that belong to those of the models that are folders."""
    folders = (Path(name) for name in names if name and Path(name).is_dir())
    return [
        file
        for folder in folders
        for file in folder.iterdir()
        if file.suffix in _MODEL_SUFFIXES or file.name in _MODEL_TEXTS
    ]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `path` if the block succeeds."""
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def text_output(path: Path | None, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """A file that is written atomically, or standard output."""
    if path is None:
        yield sys.stdout
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with atomic(path) as scratch, opener(scratch, "wt", encoding=encoding, newline="") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with text_output(path) as file:
        file.write(text)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def digest(records: Iterable[object]) -> str:
    """A hash of the content of records, whatever file they came from."""
    total = hashlib.sha256()
    for record in records:
        total.update(json.dumps(record, sort_keys=True, default=str).encode())
    return total.hexdigest()[:16]
