"""Which of a language model's sources are for training, and which for validation."""

from collections.abc import Sequence
from pathlib import Path

from ...common.files import is_on_hub
from ...common.messages import log
from ...errors import InputError, option
from ..sources import files_in, hub_splits, split_of
from .corpus import Corpus, TextSource
from .options import LMOptions


def open_corpora(data: Sequence[str], validation: Sequence[str], options: LMOptions) -> dict[str, Corpus]:
    """The corpora `train` and, if the user or the data gives one, `validation`."""
    sources: dict[str, list[TextSource]] = {"train": [], "validation": []}
    for given_as, names in (("train", data), ("validation", validation)):
        for name in names:
            if is_on_hub(name, needs_owner=True):
                found = _hub_sources(name, given_as, options, is_training_data=name in data)
            else:
                found = _local_sources(Path(name), given_as)
            for split, source in found:
                # The training data's own validation split serves only if the user names none.
                if split == given_as or (split == "validation" and not validation):
                    sources[split].append(source)

    # A validation file may lie inside the training folder.
    held_out = {source.resolve() for source in sources["validation"] if isinstance(source, Path)}
    rest = [source for source in sources["train"] if not isinstance(source, Path) or source.resolve() not in held_out]
    sources["train"] = rest or sources["train"]

    _refuse_idle_options(Corpus([*sources["train"], *sources["validation"]], options))
    corpora = {split: Corpus(found, options) for split, found in sources.items() if found}
    for split, corpus in corpora.items():
        shown = [str(source) if isinstance(source, Path) else "a Hub data set" for source in corpus.sources]
        more = " …" if len(shown) > 3 else ""
        log.info("Reading %s%s as the %s text.", ", ".join(shown[:3]), more, split)
    return corpora


def _hub_sources(name: str, given_as: str, options: LMOptions, is_training_data: bool) -> list[tuple[str, TextSource]]:
    splits = hub_splits(name, options.data_config)
    if given_as in splits:
        return list(splits.items())
    if is_training_data:
        raise InputError(f"{name} has no validation split. Leave out {option('validation')} to hold some of it out.")
    return [(given_as, splits["train"])]


def _local_sources(path: Path, given_as: str) -> list[tuple[str, TextSource]]:
    """The files of a path, each with its split. In a folder that mixes splits, held-out files keep their own."""
    files = files_in(path)
    named = [split_of(file, path) if path.is_dir() else None for file in files]
    if len(set(named)) == 1:
        return [(given_as, file) for file in files]
    unnamed = "train" if given_as == "train" or "validation" in named else given_as
    return [(split or unnamed, file) for split, file in zip(named, files, strict=True)]


def _refuse_idle_options(everything: Corpus) -> None:
    options = everything.options
    options.check_formats(everything.sources)
    if all(isinstance(source, Path) for source in everything.sources):
        options.refuse(["data_config"], "without a Hub data set")
    if options.text_column and not everything.has_table():
        options.refuse(["text_column"], "to text files")
