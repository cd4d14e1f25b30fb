"""Distillation: what a small student takes from a trained classifier, its teacher."""

from collections.abc import Sequence

import numpy as np
import torch

from ...classification.examples import Example
from ...classification.running import classify, is_multi_label
from ...common.inference import in_training_precision
from ...common.loading import Model, Tokenizer
from ...errors import InputError
from .data import LabelledData
from .options import ClassifierOptions
from .recipe import ClassifierRecipe

TEACHERS_SHARE = 0.5  # of a labelled row's target. The rest is its label.
PIECE_TOKENS = 14
EMBEDDING_DEVIATION = 0.015  # So small, they learn faster than the layers, which would learn the texts by heart.
COMMON_TOKENS = 65_536  # Of a larger vocabulary, the later and rarer tokens are read only if a text has them.
TOKENS_AT_ONCE = 1024


def is_ready_teacher(recipe: ClassifierRecipe, data: LabelledData) -> bool:
    """Whether the run starts from a classifier for this very task, which then needs no more training."""
    if recipe.start is None or not recipe.start_has_labels(data.names):
        return False
    if is_multi_label(recipe.start.config) != data.multi_label:
        raise InputError("The teacher and the table have the same labels, but only one of them allows several a row.")
    return True


def teacher_options(recipe: ClassifierRecipe) -> ClassifierOptions:
    """A teacher trains with the defaults. The user's schedule, condition and config are the student's."""
    options = recipe.options
    return ClassifierOptions(
        from_model=options.from_model,
        revision=options.revision,
        encoder=options.encoder,
        trust_remote_code=options.trust_remote_code,
        seed=options.seed,
        max_length=options.max_length,
        device=recipe.device.type,
        dtype=options.dtype,
    )


def teachers_probabilities(teacher: Model, examples: Sequence[Example], names: list[str]) -> np.ndarray:
    """In the order of these labels, which need not be the teacher's."""
    own = [teacher.config.id2label[index] for index in range(len(names))]
    return classify(teacher, examples)[:, [own.index(name) for name in names]]


def pieces_of(examples: Sequence[Example], tokenizer: Tokenizer) -> list[Example]:
    """Each text, cut into short ones. The teacher's answers to these show which words it goes by."""
    opening, closing = _special_tokens(tokenizer)
    pieces = []
    for example in examples:
        ids = example["input_ids"]
        tokens = ids[len(opening) : len(ids) - len(closing)]
        if len(tokens) < 2:
            continue
        for part in np.array_split(tokens, max(2, round(len(tokens) / PIECE_TOKENS))):
            piece = np.array([*opening, *part, *closing], np.int32)
            pieces.append({"input_ids": piece, "token_type_ids": np.zeros(len(piece), np.int8)})
    return pieces


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those before a text, and those after it."""
    empty_text = tokenizer("").input_ids
    return empty_text[:1], empty_text[1:]


def with_soft_labels(teacher: Model, data: LabelledData) -> list[Example]:
    """The training examples, the unlabelled ones and the pieces of both, each with a probability for each label."""
    labelled = data.tokenized.examples["train"]
    examples = [*labelled, *data.tokenized.examples.get("unlabelled", [])]
    if not data.has_pairs:
        examples += pieces_of(examples, data.tokenized.tokenizer)
    with in_training_precision(teacher, data.recipe.dtype == "bfloat16") as fast:
        soft = teachers_probabilities(fast, examples, data.names).astype(np.float32)
    truth = data.targets["train"] if data.multi_label else np.eye(len(data.names))[data.targets["train"]]
    soft[: len(labelled)] = TEACHERS_SHARE * soft[: len(labelled)] + (1 - TEACHERS_SHARE) * truth
    return [example | {"labels": target} for example, target in zip(examples, soft, strict=True)]


@torch.no_grad()
def take_embeddings(student: Model, teacher: Model, data: LabelledData) -> None:
    """The principal components of the teacher's reading of each token alone, as in model2vec.

    The student then knows something of words that its texts lack.
    """
    table = student.get_input_embeddings().weight
    tokenizer, examples = data.tokenized
    in_texts = np.concatenate(
        [row["input_ids"] for split in ("train", "unlabelled") for row in examples.get(split, [])]
    )
    tokens = torch.from_numpy(np.union1d(np.arange(min(len(table), COMMON_TOKENS)), in_texts))
    opening, closing = _special_tokens(tokenizer)
    rows = torch.tensor([*opening, 0, *closing]).repeat(len(tokens), 1)
    rows[:, len(opening)] = tokens
    with in_training_precision(teacher, data.recipe.dtype == "bfloat16") as fast:
        parts = [
            fast.bert(part.to(teacher.device)).last_hidden_state.mean(1).cpu() for part in rows.split(TOKENS_AT_ONCE)
        ]
    states = torch.cat(parts).float()
    states -= states.mean(0)
    directions = torch.linalg.eigh(states.T @ states).eigenvectors.flip(1)[:, : table.shape[1]]
    components = states @ directions
    table[tokens, : components.shape[1]] = components * (EMBEDDING_DEVIATION / components.std().clamp(min=1e-12))
