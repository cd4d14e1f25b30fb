"""Where each of a classifier's splits comes from, and how rows are held out."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...classification.labels import label_key
from ...common.files import is_on_hub
from ...errors import InputError
from ...tabular.reader import Source
from ..sources import hub_splits, split_files
from .options import ClassifierOptions

SPLIT_SEED = 0  # not the run's, so that runs with different seeds are scored on the same rows


def find_splits(
    data: Source, validation: Source | None, test: Source | None, options: ClassifierOptions
) -> dict[str, list[Source]]:
    """The tables of each split. Those that the user names take the place of the data's own."""
    splits = _splits_of(data, "train", options)
    for split, given in (("validation", validation), ("test", test)):
        if given is not None:
            found = _splits_of(given, split, options)
            if split not in found:
                raise InputError(f"{given} has no {split} split.")
            splits[split] = found[split]

    if not any(isinstance(name, str | Path) and not Path(name).exists() for name in (data, validation, test)):
        options.refuse(["data_config"], "without a Hub data set")
    if "validation" in splits:
        options.refuse(["validation_share"], "beside a validation split")
    return splits


def _splits_of(source: Source, given_as: str, options: ClassifierOptions) -> dict[str, list[Source]]:
    """Those of a Hub data set, or of a folder with files such as train.csv. A lone table is what it is given as."""
    if isinstance(source, pd.DataFrame) or Path(source).is_file():
        return {given_as: [source]}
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
        elif names := getattr(getattr(feature, "feature", None), "names", None):  # a list of labels
            frame[column] = [[names[index] for index in row] for row in frame[column]]
            frame.attrs[column] = names
    return frame


def stratified(rows: pd.DataFrame, size: int) -> np.ndarray:
    """Which rows are in a sample that has each class in proportion, and if it can every class."""
    strata = rows["labels"].map(lambda labels: "\0".join(map(label_key, labels)))
    shuffled = strata.sample(frac=1, random_state=SPLIT_SEED)
    classes = shuffled.groupby(shuffled)
    place_in_class = classes.cumcount() / classes.transform("size")
    return rows.index.isin(place_in_class.sort_values(kind="stable").index[:size])
