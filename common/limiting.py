"""Giving a loaded model the memory that a variant's settings describe."""

from typing import Any, NamedTuple

import torch

from ..configuration import LimitedMemoryConfig, MemoryConfig
from ..errors import InputError, as_input_error
from ..memory import MemoryModel, ValueStatistics, abilities, memory_kind
from ..modeling_limited import LimitedMemoryForCausalLM
from .loading import Model, Tokenizer
from .variants import MEMORY_KEYS, Variant, spelt

# For a model that was trained without the limit. Its heads park attention on the first token, so without `keep_first` a
# limit mostly measures a word's position. The paper's floor of 0.0001 would drown its values in noise. With
# ours, the noise of a forgotten value is as large as the values themselves.
PRETRAINED = {"keep_first": True}
PRETRAINED_NOISY = {"relative_noise": True, "precision_floor": LimitedMemoryConfig.precision_floor}
DEFAULT_DECAY = {"exponential": 0.1, "power": 2.0}  # Under each, the noise reaches the values' size near 100 tokens.

# The values' mean and variance come from this text, and never from the scored one, whose later words would leak.
CALIBRATION_TEXT = (
    "The ferry left the island at seven, as it had on every weekday for forty years. Maria, who taught chemistry "
    "at the school on the mainland, usually spent the crossing marking homework, but that morning the sea was too "
    'rough for it. "You\'ll want to sit near the middle," the mate told her. "It gets worse after the lighthouse." '
    "She thanked him and stayed where she was.\n\n"
    "Tides are caused by the pull of the moon and, to a lesser degree, of the sun. In most places there are two "
    "high tides a day, about 12 hours and 25 minutes apart. Their height depends on the shape of the coast: in a "
    "narrow bay the water may rise by more than ten metres, while in the open ocean it hardly rises by one. "
    "Engineers have long hoped to turn this movement into electricity, although few of their plans have proved "
    "cheap enough to build.\n\n"
    "On Tuesday the council voted, by nine votes to four, to close the old market for repairs. Traders said that "
    "they had not been asked, and that many of them would not survive a winter without customers. A spokeswoman "
    "replied that the roof was no longer safe. What else could they have done? I have bought my bread there since "
    "I was a child, and I still don't know who is right. If you go, take an umbrella, turn left at the church, "
    "and ask for whatever is fresh."
)


def memory_fields(variant: Variant, present_kind: str, is_pretrained: bool) -> dict[str, Any]:
    """The fields of a config for a variant's memory. A change of kind starts from that kind's defaults."""
    kind = variant.memory or present_kind
    variant.check_keys(kind)
    given = {field: getattr(variant, key) for key, field in MEMORY_KEYS[kind].items() if key in variant.settings()}
    if kind == "none" and present_kind == "none" and variant.memory is None:
        return {}
    if kind == "none":
        return {"memory": "noisy", "memory_noise": False}
    if kind == present_kind:
        return given
    defaults = {field: getattr(MemoryConfig, field) for field in MEMORY_KEYS[kind].values() if field != "initial_decay"}
    defaults |= {"memory": kind, "memory_noise": kind == "noisy"}
    if is_pretrained:
        defaults |= PRETRAINED
    if is_pretrained and kind == "noisy":
        defaults |= PRETRAINED_NOISY | {"initial_decay": DEFAULT_DECAY[variant.curve or "exponential"]}
    return defaults | given


def describe_memory(model: Model) -> str:
    """A model's memory as `--memory` would take it. θ is left out where it differs between heads."""
    kind = memory_kind(model.config)
    # The code in a checkpoint of format 1 lacks the newer fields.
    fields = MEMORY_KEYS[kind].items()
    settings = {key: getattr(model.config, field, getattr(MemoryConfig, field)) for key, field in fields}
    if kind == "noisy":
        decay = model.decay_rates().unique()
        settings["decay"] = float(f"{decay.item():.5g}") if len(decay) == 1 else None
    return ",".join([kind, *spelt({key: value for key, value in settings.items() if value is not None})])


class Limiter:
    """Makes variants of one loaded model. They share its weights, and what is measured of it is measured once."""

    def __init__(self, model: Model, tokenizer: Tokenizer | None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._statistics: dict[int, ValueStatistics] = {}  # by the length of the context

    def limited(self, variant: Variant, **fields: Any) -> MemoryModel:
        """The model with a variant's memory. Keywords are further fields of its config."""
        present_kind = memory_kind(self.model.config)
        changes_curve = present_kind == "noisy" and variant.curve not in (None, self._curve())
        if changes_curve and variant.decay is None:
            raise InputError(f"This model's θ means something else under curve={variant.curve}. Give decay too.")
        with as_input_error():
            fields = memory_fields(variant, present_kind, is_pretrained=True) | fields
            model = self._with_memory_of_its_own().with_memory(**fields)
        if abilities(model.config).needs_calibration and not model.is_calibrated():
            context = model.config.context
            if context not in self._statistics:
                self._statistics[context] = model.value_statistics(*calibration_passage(model, self.tokenizer))
            model.memory_owner().memory.set_statistics(self._statistics[context])
        return model

    def _curve(self) -> str:
        return getattr(self.model.config, "curve", MemoryConfig.curve)

    def _with_memory_of_its_own(self) -> MemoryModel:
        if hasattr(self.model, "peft_config"):
            raise InputError("A memory limit needs a whole model. Merge the adapter into it first.")
        if hasattr(self.model, "precision_cost") and not hasattr(self.model, "with_memory"):
            raise InputError("This model's own code knows no other memory. Pass its name, and not the loaded model.")
        if not hasattr(self.model, "with_memory"):
            self.model = LimitedMemoryForCausalLM.from_model(self.model, memory_noise=False)
        return self.model


class Passage(NamedTuple):
    input_ids: torch.Tensor
    position_ids: torch.Tensor


def calibration_passage(model: MemoryModel, tokenizer: Tokenizer | None) -> Passage:
    """Where positions are learned, as in GPT-2, the values depend on them, so the second half ends the context.

    A mean from early positions alone would cost GPT-2 two more nats a token late in its window.
    """
    if tokenizer is None:
        raise InputError("This memory is calibrated on a text, so the model needs a tokenizer.")
    config = model.config
    ids = tokenizer(CALIBRATION_TEXT, verbose=False)["input_ids"][: config.max_positions]
    positions = torch.arange(len(ids))
    if getattr(config.get_text_config(), "rope_parameters", None) is None:
        positions[len(ids) // 2 :] += max(config.context - len(ids), 0)
    return Passage(torch.tensor([ids]), positions[None])
