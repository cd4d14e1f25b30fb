"""Distillation: what a small student takes from a trained classifier, its teacher."""

from collections.abc import Sequence

import numpy as np
import torch

from ...classification.examples import Example
from ...classification.running import classify
from ...common.inference import for_inference
from ...common.loading import Model
from ...configuration import TCAConfig
from ...errors import InputError
from .data import LabelledData
from .options import ClassifierOptions
from .recipe import ClassifierRecipe

TEACHERS_SHARE = 0.5  # of a labelled row's target. The rest is its label.
EMBEDDING_DEVIATION = 0.01


def is_ready_teacher(recipe: ClassifierRecipe, data: LabelledData) -> bool:
    """Whether the run starts from a classifier for this very task, which then needs no more training."""
    config = recipe.start.config if recipe.start else None
    if not isinstance(config, TCAConfig) or sorted(config.id2label.values()) != sorted(data.names):
        return False
    if (config.problem_type == "multi_label_classification") != data.multi_label:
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


def with_soft_labels(teacher: Model, data: LabelledData) -> list[Example]:
    """The training examples and then the unlabelled ones, each with a probability for each label."""
    labelled = data.tokenized.examples["train"]
    examples: Sequence[Example] = [*labelled, *data.tokenized.examples.get("unlabelled", [])]
    dtype = torch.bfloat16 if data.recipe.dtype == "bfloat16" else None
    soft = teachers_probabilities(for_inference(teacher, dtype), examples, data.names).astype(np.float32)
    truth = data.targets["train"] if data.multi_label else np.eye(len(data.names))[data.targets["train"]]
    soft[: len(labelled)] = TEACHERS_SHARE * soft[: len(labelled)] + (1 - TEACHERS_SHARE) * truth
    return [example | {"labels": target} for example, target in zip(examples, soft, strict=True)]


@torch.no_grad()
def take_embeddings(student: Model, teacher: Model) -> None:
    """Their principal components, so that the student knows something of words that its texts lack."""
    own = student.get_input_embeddings().weight
    table = teacher.get_input_embeddings().weight[: len(own)].cpu().float()
    table = table - table.mean(0)
    directions = torch.linalg.eigh(table.T @ table).eigenvectors.flip(1)[:, : own.shape[1]]
    components = table @ directions
    own[:, : components.shape[1]] = components * (EMBEDDING_DEVIATION / components.std())
