"""The options of `train classifier`."""

from typing import Annotated, Literal

from ...common.options import Count, Fraction, doc, suggestion
from ...errors import InputError
from ..options import MinRows, TrainOptions
from .conditions import CONDITIONS


class ClassifierOptions(TrainOptions, kw_only=True, frozen=True):
    condition: Annotated[str | None, doc(f"One of {', '.join(CONDITIONS)}. The default is tca-rms-clt.")] = None
    encoder: Annotated[
        Literal["intact", "whole", "embeddings"] | None,
        doc(
            "How to use the encoder of --from. intact, the default, puts two new layers on it. Of a BERT, whole turns "
            "its own layers into the condition's, and embeddings keeps only those."
        ),
    ] = None
    distil: Annotated[
        bool, doc("End with the small two-layer model, taught by the one that --from gives, and many times as fast.")
    ] = False
    pair_column: Annotated[str | None, doc("Column of the second text of a pair.")] = None
    label_column: Annotated[str | None, doc("Column of the labels.")] = None
    label_separator: Annotated[str | None, doc("What separates several labels in a cell, for multi-label data.")] = None
    missing_label: Annotated[
        list[str], doc("A label that means 'none', instead of NA, NaN, NULL and the Hub's -1. Repeatable.")
    ] = []
    max_length: Annotated[Count | None, doc("Tokens kept of a text. The default is 512.")] = None
    max_train_rows: Annotated[Count | None, doc("Train on a stratified sample of this many rows.")] = None
    validation_share: Annotated[
        Fraction | None,
        doc("Share of the rows held out when there is no validation split. The default is 0.1, or cross-validation."),
    ] = None
    token_dropout: Annotated[Fraction | None, doc("Share of the tokens hidden at random in training.")] = None
    weight_average: Annotated[Fraction | None, doc("Share of the run over which the weights are averaged.")] = None
    min_rows: MinRows = 2  # With 3, a model of 300 rows of AG News lost four points of accuracy.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.condition is not None and self.condition not in CONDITIONS:
            raise InputError(f"There is no condition {self.condition!r}.{suggestion(self.condition, CONDITIONS)}")
