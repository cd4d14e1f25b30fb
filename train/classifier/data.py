"""A classifier's data: labelled tables, checked, split and tokenised."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...classification.examples import LABEL_COLUMNS, TEXT_COLUMNS, Example, encode, text_columns
from ...classification.labels import MISSING_LABELS, class_names, label_key, label_targets, read_labels
from ...common.files import digest, is_on_hub
from ...common.loading import load_tokenizer
from ...common.messages import log
from ...errors import InputError
from ...tabular.cells import as_text
from ...tabular.reader import Source, Table
from ..options import ClassifierOptions
from ..run import source_config
from ..sources import hub_splits, split_files
from ..tokenization import train_classifier_tokenizer

MOST_FRACTIONS = 5  # among the classes, which allows for half stars
SPLIT_SEED = 0  # not the run's, so that runs with different seeds are scored on the same rows


def _named_splits(source: Source, options: ClassifierOptions) -> dict[str, list[Source]]:
    """The splits of a Hub data set or of a folder with files such as train.csv. A lone table has the name ''."""
    if isinstance(source, pd.DataFrame) or Path(source).is_file():
        return {"": [source]}
    if is_on_hub(source, needs_owner=True):
        return {name: [_with_label_names(rows)] for name, rows in hub_splits(str(source), options.data_config).items()}
    splits = split_files(Path(source))
    if "train" not in splits:
        raise InputError(f"{source} holds no table named train, such as train.csv.")
    return {split: list(files) for split, files in splits.items()}


def _with_label_names(dataset: Any) -> pd.DataFrame:
    """A Hub split with the names of its classes. Its -1 means no label, and `attrs` has their order."""
    frame = dataset.to_pandas()
    for column, feature in dataset.features.items():
        if names := getattr(feature, "names", None):
            frame[column] = frame[column].map(dict(enumerate(names)))
            frame.attrs[column] = names
        elif names := getattr(getattr(feature, "feature", None), "names", None):
            frame[column] = [[names[index] for index in row] for row in frame[column]]
            frame.attrs[column] = names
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
        options.check_formats(source for found in sources.values() for source in found)
        if not any(isinstance(name, str | Path) and not Path(name).exists() for name in (data, validation, test)):
            options.refuse(["data_config"], "without a Hub data set")
        if "validation" in sources:
            options.refuse(["validation_share"], "beside a validation split")
        self._stated_names: list[str] = []  # the classes of a Hub data set, in the order of their ids
        self.splits = {
            name: pd.concat([self._read(name, source) for source in found], ignore_index=True)
            for name, found in sources.items()
        }
        if len({"pair" in rows for rows in self.splits.values()}) > 1:
            raise InputError("Some splits hold pairs of texts and others single texts.")
        self._drop_unlabelled()
        self.names = class_names(self.splits["train"]["labels"])
        self._check_classes()
        if self._stated_names and {*map(label_key, self.names)} <= {*map(label_key, self._stated_names)}:
            self.names = list(self._stated_names)
        kind = "Several labels a row" if self.multi_label else "One label a row"
        log.info("%s, of %s. The first text is %r.", kind, self.names[:20], self.splits["train"]["text"].iloc[0][:60])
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

    def _read(self, split: str, source: Source) -> pd.DataFrame:
        options = self.options
        table = Table(
            source, [options.text_column] if options.text_column else [*TEXT_COLUMNS, *LABEL_COLUMNS], options
        )
        columns = text_columns(table, options.text_column, options.pair_column)
        frame = table.frame()
        labels = read_labels(table, frame, columns, options.label_column, options.label_separator)
        if labels is None:
            raise InputError(f"{table.name} has no column of labels with a usual name. Name it with --label-column.")
        self.multi_label |= labels.multi_label
        if isinstance(source, pd.DataFrame):
            self._stated_names = self._stated_names or source.attrs.get(labels.source, [])
        texts_named = " and ".join(map(str, columns))
        log.info("Reading %s as the %s split (texts: %s; labels: %s).", table.name, split, texts_named, labels.source)
        texts = {
            name: [as_text(cell).strip() for cell in frame[c]]
            for name, c in zip(("text", "pair"), columns, strict=False)
        }
        if len(frame) and not any(texts["text"]):
            raise InputError(f"Column {columns[0]!r} of {table.name} holds no text. Is --text-column right?")
        return pd.DataFrame(texts | {"labels": pd.Series(labels.rows, dtype=object)})

    def _drop_unlabelled(self) -> None:
        seen = {name for row in self.splits["train"]["labels"].dropna() for name in row}
        anywhere = {name for rows in self.splits.values() for row in rows["labels"].dropna() for name in row}
        usual = (name for name in anywhere if name.casefold() in MISSING_LABELS)
        missing = {(name,) for name in self.options.missing_label or usual}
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
        fractions = [name for name in self.names if re.fullmatch(r"-?\d*[.,]\d+", name)]
        if len(fractions) > MOST_FRACTIONS and self.options.label_column is None:
            raise InputError(
                f"Labels such as {fractions[0]} are scores on a scale, and a classifier ignores their order. To train "
                "on them as classes all the same, name their column with --label-column."
            )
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
            tokenizer = load_tokenizer(name, options.trust_remote_code, options.revision)
            if tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token
        else:
            joined = [" ".join(texts) for texts in self._texts("train").itertuples(index=False)]
            tokenizer = train_classifier_tokenizer(joined, options.vocab_size or 16_384, options.min_rows)
        if options.from_model:
            limit = source_config(options).max_position_embeddings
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
