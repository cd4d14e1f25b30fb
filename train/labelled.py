"""A classifier's data: labelled tables, checked, split and tokenised."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.encoding import LABEL_COLUMNS, TEXT_COLUMNS, Example, encode, text_columns
from ..analysis.labels import MISSING_LABELS, class_names, is_list, label_key, label_targets, parse_labels
from ..cells import as_text
from ..errors import InputError
from ..files import digest, is_on_hub
from ..loading import load_config, load_tokenizer
from ..messages import log
from ..table_reader import Source, Table
from .settings import ClassifierOptions
from .sources import SPLIT_NAMES, files_in, hub_splits
from .tokenization import train_classifier_tokenizer

SPLIT_SEED = 0  # not the run's, so that runs with different seeds are scored on the same rows


def _named_splits(source: Source, options: ClassifierOptions) -> dict[str, list[Source]]:
    """The splits of a Hub data set or of a folder with files such as train.csv. A lone table has the name ''."""
    if isinstance(source, pd.DataFrame) or Path(source).is_file():
        return {"": [source]}
    if is_on_hub(source, needs_owner=True):
        return {name: [_with_label_names(rows)] for name, rows in hub_splits(str(source), options.data_config).items()}
    splits: dict[str, list[Source]] = {}
    for file in files_in(Path(source)):
        if split := SPLIT_NAMES.get(re.split(r"[.-]", file.name.lower())[0]):
            splits.setdefault(split, []).append(file)
    if "train" not in splits:
        raise InputError(f"{source} holds no table named train, such as train.csv.")
    return splits


def _with_label_names(dataset: Any) -> pd.DataFrame:
    """A Hub split with the names of its classes. Its -1 means no label."""
    frame = dataset.to_pandas()
    for column, feature in dataset.features.items():
        if names := getattr(feature, "names", None):
            frame[column] = frame[column].map(dict(enumerate(names)))
        elif names := getattr(getattr(feature, "feature", None), "names", None):
            frame[column] = [[names[index] for index in row] for row in frame[column]]
    return frame


def _stratified(rows: pd.DataFrame, size: int) -> np.ndarray:
    """Which rows are in a sample that has each class in proportion, and if it can every class."""
    strata = (
        rows["labels"].map(lambda labels: "\0".join(map(label_key, labels))).sample(frac=1, random_state=SPLIT_SEED)
    )
    classes = strata.groupby(strata)
    order = (classes.cumcount() / classes.transform("size")).sort_values(kind="stable")
    return rows.index.isin(order.index[:size])


class LabelledData:
    """The splits `train`, `validation` and perhaps `test`. Each has `text`, perhaps `pair`, and `labels`."""

    def __init__(
        self, data: Source, validation: Source | None, test: Source | None, options: ClassifierOptions
    ) -> None:
        self.options, self.multi_label = options, options.label_separator is not None
        self.counts: dict[str, int] = {}  # of rows dropped, cut or repeated
        sources = _named_splits(data, options)
        sources = {"train": sources.pop("")} if "" in sources else sources
        for split, given in (("validation", validation), ("test", test)):
            if given is not None:
                found = _named_splits(given, options)
                if split not in found and "" not in found:
                    raise InputError(f"{given} has no {split} split.")
                sources[split] = found.get(split) or found[""]
        self.splits = {name: pd.concat(map(self._read, found), ignore_index=True) for name, found in sources.items()}
        if len({"pair" in rows for rows in self.splits.values()}) > 1:
            raise InputError("Some splits hold pairs of texts and others single texts.")
        self._drop_unlabelled()
        self.names = class_names(self.splits["train"]["labels"])
        self._check_classes()
        self._split()
        self.targets = {
            name: label_targets(rows["labels"], self.names, self.multi_label, f"The {name} split")
            for name, rows in self.splits.items()
        }
        texts = {name: list(self._texts(name).itertuples(index=False, name=None)) for name in self.splits}
        self.identity = {name: digest([self.names, texts[name], self.targets[name].tolist()]) for name in self.splits}
        seen = set(texts["train"])
        for name in (name for name in texts if name != "train"):
            self._count(f"{name}_rows_also_in_train", sum(text in seen for text in texts[name]))

    def _count(self, name: str, count: int) -> None:
        self.counts[name] = count
        if count:
            log.warning("%s: %s.", name.replace("_", " ").capitalize(), f"{count:,}")

    def _texts(self, split: str) -> pd.DataFrame:
        return self.splits[split].drop(columns="labels")

    def _read(self, source: Source) -> pd.DataFrame:
        options = self.options
        table = Table(
            source, [options.text_column] if options.text_column else [*TEXT_COLUMNS, *LABEL_COLUMNS], options
        )
        columns = text_columns(table, options.text_column, options.pair_column)
        label = table.require(options.label_column, LABEL_COLUMNS, "--label-column")
        frame = table.frame()
        self.multi_label |= any(map(is_list, frame[label]))
        texts = {
            name: [as_text(cell).strip() for cell in frame[c]]
            for name, c in zip(("text", "pair"), columns, strict=False)
        }
        # An empty list means that no label applies, and an empty cell that the row was not labelled.
        labels = [
            parse_labels(cell, options.label_separator) or (() if is_list(cell) else None) for cell in frame[label]
        ]
        return pd.DataFrame(texts | {"labels": pd.Series(labels, dtype=object)})

    def _drop_unlabelled(self) -> None:
        missing = {(name,) for name in self.options.missing_label or MISSING_LABELS}
        seen = {name for row in self.splits["train"]["labels"].dropna() for name in row}
        # Files saved from the Hub keep its -1 for "no label". Beside 1, or 0 and 1, it is a point on a scale.
        if not self.options.missing_label and ("-1" not in seen or ({"0", "1", "2"} <= seen and "-2" not in seen)):
            missing.add(("-1",))
        for name, rows in list(self.splits.items()):
            labelled = np.array([labels is not None and labels not in missing for labels in rows["labels"]], bool)
            self._count(f"{name}_rows_dropped_without_label", int((~labelled).sum()))
            self.splits[name] = rows[labelled]
            if name == "test" and len(rows) and not labelled.any():
                log.warning("The test split has no labels, so there are no test metrics.")
                del self.splits[name]
            elif not labelled.any():
                raise InputError(f"The {name} split is empty: it has no row with a label.")

    def _check_classes(self) -> None:
        train = self.splits["train"]["labels"]
        if len(self.names) < 2:
            raise InputError(f"The training data has only one class, {', '.join(map(repr, self.names))}.")
        if len(self.names) > max(len(train) / 2, 20):
            raise InputError(f"{len(train):,} rows have {len(self.names):,} labels. Is --label-column right?")
        spellings = {name for rows in self.splits.values() for row in rows["labels"] for name in row}
        known = {label_key(name): name for name in self.names}
        for name in sorted(name for name in spellings - {*self.names} if label_key(name) in known):
            log.warning("Reading the label %r as %r.", name, known[label_key(name)])

    def _split(self) -> None:
        train, cap = self.splits["train"], self.options.max_train_rows
        if "validation" not in self.splits:
            held_out = min(max(1, round(len(train) * self.options.validation_share)), 5000)
            if len(train) - held_out < 2:
                raise InputError(
                    f"Holding out {held_out} of {len(train)} rows leaves too few to train on. Lower --validation-share."
                )
            kept = _stratified(train, len(train) - held_out)
            train, self.splits["validation"] = train[kept], train[~kept]
            log.info("Validating on %s rows of the training data.", f"{held_out:,}")
        self.splits["train"] = train[_stratified(train, cap)] if cap else train

    @cached_property
    def tokenized(self) -> tuple[Any, dict[str, list[Example]]]:
        """The tokenizer, and the examples of each split."""
        options, limit = self.options, self.options.config.get("max_position_embeddings", 2**31)
        if name := options.tokenizer or options.from_model:
            tokenizer = load_tokenizer(name, options.trust_remote_code)
            if tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token
        else:
            tokenizer = train_classifier_tokenizer(
                self._texts("train").to_numpy().ravel(), options.vocab_size or 16_384
            )
        if options.from_model:
            limit = load_config(options.from_model, options.trust_remote_code).max_position_embeddings
        length = options.max_length or min(512, limit)
        if not 4 <= length <= limit:
            raise InputError(f"--max-length must be at least 4, and no more than the model's {limit:,} positions.")
        tokenizer.model_max_length = length
        tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True  # as `encode` reads them
        inputs = ["input_ids", "token_type_ids", "attention_mask"]  # or a pipeline would not tell a pair's texts apart
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = inputs
        examples = {name: encode(tokenizer, self._texts(name), length) for name in self.splits}
        for name, rows in examples.items():
            self._count(f"{name}_texts_cut_to_max_length", sum(row.pop("cut") for row in rows))
            for row, target in zip(rows, self.targets[name], strict=True):
                row["labels"] = target
        return tokenizer, examples
