"""The options of both training commands, and those of `convert` and `export`."""

from typing import Annotated, Any, Literal

from ..common.options import Count, InputOptions, Options, Positive, Seed, doc

MinRows = Annotated[
    Count, doc("Fewest rows that a trained tokenizer's token must occur in, so that rare names stay out.")
]


class TrainOptions(InputOptions, kw_only=True, frozen=True):
    """Options of both training commands."""

    from_model: Annotated[
        str | None, doc("Checkpoint to start from: a folder or a name on the Hub, with any settings of its memory.")
    ] = None
    revision: Annotated[str | None, doc("Branch, tag or commit of that checkpoint on the Hub.")] = None
    device: Annotated[str | None, doc("Such as cpu, cuda or mps. The default is the accelerator, if any.")] = None
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        doc("Type of the matrix products; weights stay in float32. The default is bfloat16 where that is faster."),
    ] = None
    data_config: Annotated[str | None, doc("Configuration of a Hub data set.")] = None
    text_column: Annotated[str | None, doc("Column of the texts.")] = None
    tokenizer: Annotated[str | None, doc("Tokenizer to use. By default one is trained on the training data.")] = None
    vocab_size: Annotated[Count | None, doc("Most tokens in a trained tokenizer.")] = None
    min_rows: MinRows = 5
    epochs: Annotated[Positive | None, doc("Passes over the training data.")] = None
    max_steps: Annotated[Count | None, doc("Optimiser steps, instead of epochs.")] = None
    batch_size: Annotated[Count | None, doc("Examples in an optimiser step, over all processes.")] = None
    learning_rate: Annotated[Positive | None, doc("Peak learning rate.")] = None
    seed: Annotated[Seed, doc("Seed of the weights, the batch order, dropout and noise.")] = 0
    config: Annotated[dict[str, Any], doc("A field of the model's config, as NAME=VALUE. Repeatable.")] = {}
    arguments: Annotated[dict[str, Any], doc("Any field of TrainingArguments, as NAME=VALUE. Repeatable.")] = {}
    push_to_hub: Annotated[str | None, doc("Repository to push the model to, as OWNER/NAME.")] = None
    public: Annotated[bool, doc("Make a new repository public.")] = False


class ConvertOptions(Options, kw_only=True, frozen=True):
    """How the model is loaded."""

    revision: Annotated[str | None, doc("Branch, tag or commit of a model on the Hub.")] = None
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], doc("Type of the saved weights.")] = "float32"


class ExportOptions(Options, kw_only=True, frozen=True):
    """How the classifier is loaded."""

    revision: Annotated[str | None, doc("Branch, tag or commit of a model on the Hub.")] = None
