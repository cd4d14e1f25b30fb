"""A named condition of a study of language models."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ...common.variants import SCORING_KEYS, Variant, parse_settings, spelt
from ...errors import InputError
from ..lm.options import LMOptions


class LMCondition(NamedTuple):
    name: str
    variant: Variant  # any settings that may follow a model's name
    penalty: float | None

    @classmethod
    def parse(cls, name: str, written: dict[str, Any] | str) -> "LMCondition":
        """From a mapping of settings, or from a string such as `memory=fading,half_life=8`."""
        settings: dict[str, Any] = dict(parse_settings(written.split(",")) if isinstance(written, str) else written)
        penalty = LMOptions.parse({"penalty": settings.pop("penalty", None)}).penalty
        variant = Variant.with_settings("", {key.replace("-", "_"): value for key, value in settings.items()})
        name = variant.label or name
        if not re.fullmatch(r"\w.{0,79}", name):
            raise InputError(
                f"A condition's name starts with a letter or a digit and has at most 80 characters: {name!r}."
            )
        return cls(name, variant, penalty)

    def settings(self) -> dict[str, Any]:
        """What the manifest locks."""
        given = self.variant.settings() | {"penalty": self.penalty, "label": None}
        return {key: value for key, value in given.items() if value is not None}

    def training_options(self) -> dict[str, Any]:
        options = {
            "memory": ",".join(spelt(self.variant.memory_settings())) or None,
            "penalty": self.penalty,
            "revision": self.variant.revision,
        }
        return {name: value for name, value in options.items() if value is not None}

    def scored(self, saved: Path) -> Variant:
        """Its trained model, with the settings for scoring."""
        return Variant(saved, **{key: getattr(self.variant, key) for key in SCORING_KEYS})
