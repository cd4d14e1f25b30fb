"""The model that a classifier's run starts with."""

from typing import Any

from torch import nn
from transformers import AutoModelForSequenceClassification

from ...common.loading import Model
from ...configuration import TCAConfig
from ...modeling_tca import TCAForSequenceClassification
from ..recipe import Start
from .data import LabelledData
from .recipe import FEW_ROWS, ClassifierRecipe

# A rare word keeps most of its random start, which acts as noise. Starting small lets what it learns prevail.
EMBEDDING_SCALE = 0.1


def starting_model(data: LabelledData, recipe: ClassifierRecipe) -> Model:
    fields = recipe.model_fields | {
        "id2label": dict(enumerate(data.names)),
        "label2id": {name: index for index, name in enumerate(data.names)},
        "problem_type": "multi_label_classification" if data.multi_label else "single_label_classification",
        "text_pairs": data.has_pairs,
    }
    start = recipe.start
    if start is None or recipe.starts_from == "teacher":
        model = _new_model(data, recipe, fields)
    elif start.config.model_type == TCAConfig.model_type:
        model = start.model(AutoModelForSequenceClassification, ignore_mismatched_sizes=True, **fields)
        if start.config.id2label != model.config.id2label:  # The old head answers another question.
            model.reset_head()
    else:
        model = _on_encoder(data, recipe, start, fields)
    if model.config.pretrained_encoder is not None:
        # Most words never occur in training, and keep their place among those that do. It also halves the weights.
        model.get_input_embeddings().requires_grad_(False)
    for name in ("bos_token_id", "eos_token_id"):  # Trainer would set these too, with a warning.
        token = getattr(data.tokenized.tokenizer, name)
        if token is not None:
            setattr(model.config, name, token)
    return model


def _new_model(data: LabelledData, recipe: ClassifierRecipe, fields: dict[str, Any]) -> Model:
    tokenizer = data.tokenized.tokenizer
    sizes = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": recipe.max_length,
        "pad_token_id": tokenizer.pad_token_id,
    }
    model = TCAForSequenceClassification(TCAConfig(**sizes | fields))
    for table in model.bert.embeddings.children():
        if isinstance(table, nn.Embedding):
            table.weight.detach().mul_(EMBEDDING_SCALE)
    return model


def _on_encoder(data: LabelledData, recipe: ClassifierRecipe, start: Start, fields: dict[str, Any]) -> Model:
    embeddings_only = None if recipe.starts_from == "intact" else recipe.starts_from == "embeddings"
    separator = data.tokenized.tokenizer.sep_token_id
    # Learning to read two texts together takes more rows than this. An encoder can compare them from the start.
    has_few_pairs = data.has_pairs and len(data.splits["train"]) <= FEW_ROWS
    if recipe.starts_from == "intact" and data.has_pairs and separator is not None:
        fields = {"pairs_apart": has_few_pairs, "sep_token_id": separator} | fields
    return TCAForSequenceClassification.from_encoder(start.name, embeddings_only, revision=start.revision, **fields)
