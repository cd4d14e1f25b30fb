"""Finding training data: files, folders of them, and data sets on the Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import suffix
from ..table_reader import TABLE_SUFFIXES
from .run_folder import IDENTITY

SPLIT_NAMES = {"train": "train", "test": "test", "validation": "validation", "valid": "validation", "dev": "validation"}
Sources = str | Path | Sequence[str | Path]


def as_names(sources: Sources | None) -> list[str]:
    return [str(name) for name in ([sources] if isinstance(sources, str | Path) else sources or [])]


def files_in(path: Path) -> list[Path]:
    """A file itself, or the texts and tables at any depth of a folder, in a fixed order.

    Hidden files are left out, and so are the folders of training runs.
    """
    if path.is_file():
        return [path]
    visible = (file for file in path.rglob("*") if not any(part[0] in ".~" for part in file.relative_to(path).parts))
    runs = {identity.parent for identity in path.rglob(IDENTITY)}
    visible = (file for file in visible if runs.isdisjoint(file.parents))
    found = sorted(file for file in visible if file.is_file() and suffix(file) in ("", ".txt", ".md", *TABLE_SUFFIXES))
    if not found:
        raise InputError(f"{path} holds no text file or table.")
    return found


def hub_splits(name: str, config: str | None) -> dict[str, Any]:
    """The splits `train`, `validation` and `test` of a Hub data set, as far as it has them."""
    import datasets

    try:
        splits = datasets.load_dataset(name, config)
    except Exception as error:  # each layer under datasets has errors of its own
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{name} is no local path, and cannot be loaded from the Hub: {cause}") from error
    if "train" not in splits:
        raise InputError(f"{name} has no train split, only {', '.join(splits)}.")
    return {SPLIT_NAMES[split]: rows for split, rows in splits.items() if split in SPLIT_NAMES}
