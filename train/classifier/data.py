"""A classifier's data: labelled tables, checked, split and tokenised."""

import re
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...classification.examples import Example, encode, text_columns
from ...classification.labels import MISSING_LABELS, class_names, label_key, label_targets, read_labels
from ...common.files import digest
from ...common.loading import Tokenizer, load_tokenizer
from ...common.messages import log
from ...errors import InputError, option
from ...tabular.cells import as_text
from ...tabular.column_names import CLASSIFIED_TEXT, LABEL
from ...tabular.reader import Source, open_table
from ...tabular.texts import Texts, text_table
from ..tokenization import train_classifier_tokenizer
from .recipe import FEW_ROWS, VALIDATION_SHARE, VOCAB_SIZE, ClassifierRecipe
from .seen import checksums, seen_by
from .splits import find_splits, stratified

MOST_FRACTIONS = 5  # among the classes, which allows for half stars
MOST_HELD_OUT = 5000  # rows


class Tokenized(NamedTuple):
    tokenizer: Tokenizer
    examples: dict[str, list[Example]]  # of each split, and of any unlabelled texts


class _Part(NamedTuple):
    """One table of a split."""

    rows: pd.DataFrame
    multi_label: bool
    stated_names: list[str]  # the classes of a Hub data set, in the order of their ids


def _text_rows(frame: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    roles = zip(("text", "pair"), columns, strict=False)
    return pd.DataFrame({role: [as_text(cell).strip() for cell in frame[column]] for role, column in roles})


class LabelledData:
    """
    Attributes:
        splits: `train`, perhaps `validation` and `test`. Each has the columns `text`, perhaps `pair`, and `labels`.
        names: the classes, in the order of the model's outputs.
        targets: for each split, class indices or, for multi-label data, rows of 0 and 1.
        counts: of rows that were dropped, truncated or repeated.
        seen: checksums of the texts that the starting model was trained on, for these same labels.
        unlabelled: further texts for distillation, if any.
        identity: a hash of each split.
    """

    def __init__(
        self,
        data: Source,
        validation: Source | None,
        test: Source | None,
        recipe: ClassifierRecipe,
        unlabelled: Texts | None = None,
        may_cross_validate: bool = False,
    ) -> None:
        self.recipe = recipe
        self.options = recipe.options
        self.counts: dict[str, int] = {}

        sources = find_splits(data, validation, test, self.options)
        self.options.check_formats([unlabelled, *(source for found in sources.values() for source in found)])
        parts = {split: [self._read(split, source) for source in found] for split, found in sources.items()}
        self.splits = {
            split: pd.concat([part.rows for part in found], ignore_index=True) for split, found in parts.items()
        }
        self.multi_label = any(part.multi_label for found in parts.values() for part in found)
        self.has_pairs = "pair" in self.splits["train"]
        if len({"pair" in rows for rows in self.splits.values()}) > 1:
            raise InputError("Some splits hold pairs of texts and others single texts.")
        self._drop_unlabelled()

        self.names = class_names(self.splits["train"]["labels"])
        self._check_classes()
        stated = next((part.stated_names for found in parts.values() for part in found if part.stated_names), [])
        if {*map(label_key, self.names)} <= {*map(label_key, stated)}:
            self.names = list(stated)
        kind = "Several labels a row" if self.multi_label else "One label a row"
        log.info("%s, of %s. The first text is %r.", kind, self.names[:20], self.splits["train"]["text"].iloc[0][:60])

        self.seen = seen_by(recipe.start if recipe.start_has_labels(self.names) else None)
        self._hold_out_validation(may_cross_validate)
        self.targets = {
            split: label_targets(rows["labels"], self.names, self.multi_label, f"The {split} split")
            for split, rows in self.splits.items()
        }
        texts = {split: list(self.texts(split).itertuples(index=False, name=None)) for split in self.splits}
        self.identity = {split: digest([self.names, texts[split], self.targets[split].tolist()]) for split in texts}
        trained_on = set(texts.pop("train"))
        for split, held_out in texts.items():
            self._count(f"{split}_rows_also_in_train", sum(text in trained_on for text in held_out))
            if len(self.seen):
                self._count(f"{split}_rows_that_the_start_was_trained_on", int(self.was_seen(self.splits[split]).sum()))
        self.unlabelled = None if unlabelled is None else self._read_unlabelled(unlabelled)
        if self.unlabelled is not None:
            self.identity["unlabelled"] = digest(self.unlabelled.itertuples(index=False, name=None))

    @cached_property
    def tokenized(self) -> Tokenized:
        tokenizer = self._tokenizer()
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        # A pipeline must read texts as `encode` does, and needs the token types to tell a pair's texts apart.
        tokenizer.model_max_length = self.recipe.max_length
        tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = inputs

        examples = {}
        for split in self.splits:
            examples[split], truncated = encode(tokenizer, self.texts(split), self.recipe.max_length)
            self._count(f"{split}_texts_cut_to_max_length", truncated)
            for example, target in zip(examples[split], self.targets[split], strict=True):
                example["labels"] = target
        if self.unlabelled is not None:
            examples["unlabelled"] = encode(tokenizer, self.unlabelled, self.recipe.max_length).examples
        return Tokenized(tokenizer, examples)

    def _tokenizer(self) -> Tokenizer:
        options = self.recipe.options
        if self.recipe.start is not None:
            return self.recipe.start.tokenizer()
        if options.tokenizer is not None:
            return load_tokenizer(options.tokenizer, options.trust_remote_code)
        rows = [" ".join(texts) for texts in self.texts("train").itertuples(index=False)]
        return train_classifier_tokenizer(rows, options.vocab_size or VOCAB_SIZE, options.min_rows)

    def _count(self, name: str, count: int) -> None:
        self.counts[name] = count
        if count:
            log.warning("%s: %s.", name.replace("_", " ").capitalize(), f"{count:,}")

    def texts(self, split: str) -> pd.DataFrame:
        return self.splits[split].drop(columns="labels")

    def was_seen(self, rows: pd.DataFrame) -> np.ndarray:
        return np.isin(checksums(rows.drop(columns="labels")), self.seen)

    def _read(self, split: str, source: Source) -> _Part:
        options = self.options
        needs = [options.text_column] if options.text_column else [*CLASSIFIED_TEXT.names, *LABEL.names]
        table = open_table(source, needs, options)
        columns = text_columns(table, options.text_column, options.pair_column)
        frame = table.frame()
        labels = read_labels(table, frame, columns, options.label_column, options.label_separator)
        if labels is None:
            remedy = f"Name it with {option('label_column')}."
            raise InputError(f"{table.name} has no column of labels with a usual name. {remedy}")
        roles = f"texts: {' and '.join(map(str, columns))}; labels: {labels.source}"
        log.info("Reading %s as the %s split (%s).", table.name, split, roles)

        rows = _text_rows(frame, columns)
        if len(rows) and not any(rows["text"]):
            raise InputError(f"Column {columns[0]!r} of {table.name} holds no text. Is {option('text_column')} right?")
        rows["labels"] = pd.Series(labels.rows, dtype=object)
        stated_names = source.attrs.get(labels.source, []) if isinstance(source, pd.DataFrame) else []
        return _Part(rows, labels.multi_label, stated_names)

    def _read_unlabelled(self, source: Texts) -> pd.DataFrame:
        """Its different texts, without those of any split. A held-out text among them would flatter the student."""
        options = self.options
        if not options.distil:
            raise InputError(f"{option('unlabelled')} does not apply without {option('distil', True)}.")
        table = text_table(source, CLASSIFIED_TEXT.candidates(options.text_column), options)
        is_plain = list(table.columns) == ["text"]
        columns = ["text"] if is_plain else text_columns(table, options.text_column, options.pair_column)
        rows = _text_rows(table.frame(), columns)
        if ("pair" in rows) != self.has_pairs:
            raise InputError(f"Of the training data and {table.name}, only one holds pairs of texts.")
        labelled = {text for split in self.splits for text in self.texts(split).itertuples(index=False, name=None)}
        is_new = np.array([text not in labelled for text in rows.itertuples(index=False, name=None)], bool)
        kept = rows[is_new & (rows["text"] != "")].drop_duplicates()
        log.info(
            "Reading %s as unlabelled texts: %s of its %s are new.", table.name, f"{len(kept):,}", f"{len(rows):,}"
        )
        return kept

    def _label_spellings(self, *splits: str) -> set[str]:
        return {name for split in splits for labels in self.splits[split]["labels"].dropna() for name in labels}

    def _missing_labels(self) -> set[str]:
        """The labels that mean that a row has none."""
        if self.options.missing_label:
            return set(self.options.missing_label)
        missing = {name for name in self._label_spellings(*self.splits) if name.casefold() in MISSING_LABELS}
        # Files saved from the Hub keep its -1 for "no label". Beside 1, or 0 and 1, it is a point on a scale.
        trained = self._label_spellings("train")
        if "-1" not in trained or ({"0", "1", "2"} <= trained and "-2" not in trained):
            missing.add("-1")
        return missing

    def _drop_unlabelled(self) -> None:
        missing = {(name,) for name in self._missing_labels()}
        for split, rows in list(self.splits.items()):
            is_labelled = np.array([labels is not None and labels not in missing for labels in rows["labels"]], bool)
            self._count(f"{split}_rows_dropped_without_label", int((~is_labelled).sum()))
            self.splits[split] = rows[is_labelled]
            if is_labelled.any():
                continue
            if split != "test" or rows.empty:
                raise InputError(f"The {split} split is empty: it has no row with a label.")
            log.warning("The test split has no labels, so there are no test metrics.")
            del self.splits[split]

    def _check_classes(self) -> None:
        rows = len(self.splits["train"])
        if len(self.names) < 2:
            raise InputError(f"The training data has only one class, {', '.join(map(repr, self.names))}.")
        fractions = [name for name in self.names if re.fullmatch(r"-?\d*[.,]\d+", name)]
        if len(fractions) > MOST_FRACTIONS and self.options.label_column is None:
            raise InputError(
                f"Labels such as {fractions[0]} are scores on a scale, and a classifier ignores their order. To train "
                f"on them as classes all the same, name their column with {option('label_column')}."
            )
        if len(self.names) > max(rows / 2, 20):
            raise InputError(f"{rows:,} rows have {len(self.names):,} labels. Is {option('label_column')} right?")
        known = {label_key(name): name for name in self.names}
        for spelling in sorted(self._label_spellings(*self.splits) - set(self.names)):
            if label_key(spelling) in known:
                log.warning("Reading the label %r as %r.", spelling, known[label_key(spelling)])

    def _unseen(self, train: pd.DataFrame) -> pd.DataFrame:
        """The rows that may be held out. A student is new, so it has seen none of its teacher's."""
        unseen = train[~self.was_seen(train)] if len(self.seen) else train
        if len(unseen):
            return unseen
        if self.options.distil:
            return train
        raise InputError(
            f"{self.options.from_model} was trained on all these rows, so none of them can judge it. Give other rows "
            f"with {option('validation')}, or start from its encoder again."
        )

    def _hold_out_validation(self, may_cross_validate: bool) -> None:
        """Split the training rows if there is no validation split, and then cap them."""
        train = self.splits["train"]
        if "validation" not in self.splits and not (may_cross_validate and len(train) <= FEW_ROWS):
            share = VALIDATION_SHARE if self.options.validation_share is None else self.options.validation_share
            held_out = min(max(1, round(len(train) * share)), MOST_HELD_OUT)
            if len(train) - held_out < 2:
                remedy = f"Lower {option('validation_share')}."
                raise InputError(f"Holding out {held_out} of {len(train)} rows leaves too few to train on. {remedy}")
            unseen = self._unseen(train)
            self.splits["validation"] = unseen[~stratified(unseen, max(len(unseen) - held_out, 0))]
            train = train.drop(self.splits["validation"].index)
            log.info("Validating on %s rows of the training data.", f"{len(self.splits['validation']):,}")
        if self.options.max_train_rows:
            train = train[stratified(train, self.options.max_train_rows)]
        self.splits["train"] = train
