"""Finding training data: files, folders of them, and data sets on the Hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.files import suffix
from ..common.messages import log
from ..errors import InputError, option
from ..tabular.reader import TABLE_SUFFIXES
from .run_folder import IDENTITY

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "validation_matched"), "validation"),
    **dict.fromkeys(("test", "testing", "test_matched"), "test"),
}
_TEXT_SUFFIXES = ("", ".txt", ".md", ".raw", ".tokens", *(f".{name}" for name in SPLIT_NAMES))
_ABOUT_THE_FOLDER = ("readme", "license", "licence", "changelog", "dataset_info", "dataset_infos")
_SHARD = re.compile(r"([-_.](part|shard)?[-_]?\d+(-of-\d+(-[0-9a-f]+)?)?)?")
Sources = str | Path | Sequence[str | Path]


def as_names(sources: Sources | None) -> list[str]:
    return [str(name) for name in ([sources] if isinstance(sources, str | Path) else sources or [])]


def files_in(path: Path) -> list[Path]:
    """A file itself, or the texts and tables at any depth of a folder, in a fixed order.

    Hidden files, a README and its like, and the folders of training runs are left out.
    """
    if path.is_file():
        return [path]
    runs = {identity.parent for identity in path.rglob(IDENTITY)}

    def is_data(file: Path) -> bool:
        is_hidden = any(part[0] in ".~" for part in file.relative_to(path).parts)
        is_about_the_folder = file.name.lower().split(".")[0] in _ABOUT_THE_FOLDER
        has_a_known_suffix = suffix(file) in (*_TEXT_SUFFIXES, *TABLE_SUFFIXES)
        return file.is_file() and has_a_known_suffix and not is_hidden and not is_about_the_folder

    found = sorted(file for file in path.rglob("*") if is_data(file) and runs.isdisjoint(file.parents))
    if not found:
        raise InputError(f"{path} holds no text file or table.")
    return found


def split_of(file: Path, folder: Path) -> str | None:
    """The split that a file in a folder belongs to by its name: `test.txt`, `wiki.test.raw`, `dev/a.txt` or a shard."""
    *folders, name = (part.lower() for part in file.relative_to(folder).parts)
    for part in (*name.split("."), *reversed(folders)):
        for spelling, split in SPLIT_NAMES.items():
            if part.startswith(spelling) and _SHARD.fullmatch(part.removeprefix(spelling)):
                return split
    return None


def _name_each() -> str:
    return f"Name each split's file with {option('data')}, {option('validation')} and {option('test')}."


def split_files(folder: Path) -> dict[str, list[Path]]:
    """The tables of each split. A split is one table or its shards, so anything else under that name is in doubt."""
    splits: dict[str, list[Path]] = {}
    near_misses: dict[Path, str] = {}  # such as test-predictions.csv
    for file in files_in(folder):
        if split := split_of(file, folder):
            splits.setdefault(split, []).append(file)
        elif split := SPLIT_NAMES.get(re.split(r"[-_.]", file.name.lower())[0]):
            near_misses[file] = split
    for file, split in near_misses.items():
        if split not in splits:
            raise InputError(f"{file} may be the {split} split. {_name_each()}")
        log.info("Leaving out %s, since the %s split is %s.", file, split, splits[split][0])
    homes = {
        tuple(part for part in file.parent.parts if part.lower() not in SPLIT_NAMES): file
        for files in splits.values()
        for file in files
    }
    for split, files in splits.items():
        kinds = {re.sub(r"\d+(-of-\d+(-[0-9a-f]+)?)?", "#", str(file.relative_to(folder))): file for file in files}
        if len(kinds) > 1:
            one, other, *_ = kinds.values()
            raise InputError(f"Both {one} and {other} could be the {split} split. {_name_each()}")
    if len(homes) > 1:
        one, other, *_ = homes.values()
        raise InputError(f"{one} and {other} lie in different folders, so they may not belong together. {_name_each()}")
    return splits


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
