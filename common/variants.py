"""A language model with settings beside its name: `openai-community/gpt2,memory=fading,half_life=8`."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta

from ..errors import InputError
from .options import Count, NotNegative, Positive, Whole, suggestion

MemoryKind = Literal["none", "noisy", "fading", "alibi", "fleeting"]

# The keys that each memory takes, each with its field in a model's config.
MEMORY_KEYS: dict[str, dict[str, str]] = {
    "none": {},
    "noisy": {
        "decay": "initial_decay",
        "curve": "curve",
        "precision": "base_precision",
        "floor": "precision_floor",
        "relative_noise": "relative_noise",
        "noise": "memory_noise",
        "keep_first": "keep_first",
    },
    "fading": {"half_life": "half_life", "noise": "memory_noise", "keep_first": "keep_first"},
    "alibi": {"slope": "alibi_slope", "keep_first": "keep_first"},
    "fleeting": {
        "echoic": "echoic_span",
        "alpha": "fleeting_alpha",
        "length": "fleeting_length",
        "keep_first": "keep_first",
    },
}
MEMORY_PARAMETERS = tuple(dict.fromkeys(key for keys in MEMORY_KEYS.values() for key in keys))
SCORING_KEYS = ("window", "context_words", "temperature")


@dataclass(frozen=True)
class Variant:
    """A language model with settings. None leaves a setting as the model, or the command, has it.

    Args:
        model: a folder, a name on the Hub, or a loaded model.
        memory: the kind of limit. docs/memories.md has the equations.
        decay: noisy: θ, for every head.
        curve: noisy: how precision falls with distance.
        precision: noisy: τ0.
        floor: noisy: the least precision.
        relative_noise: noisy: whether precision is measured against the variance of each head's values.
        half_life: fading: the distance in tokens at which half of a value is left.
        noise: noisy and fading: whether noise is drawn.
        slope: alibi: a factor on every head's slope.
        echoic: fleeting: how many tokens are remembered in full.
        alpha: fleeting: how steeply the others fade.
        length: fleeting: the distance in tokens at which nothing is left. By default it is the window.
        keep_first: whether the first token is never forgotten.
        window: the tokens that it reads at once.
        context_words: how many words each word sees before it.
        temperature: what the logits are divided by.
        revision: a branch, tag or commit on the Hub.
        label: its name in results.
    """

    model: Any
    _: KW_ONLY
    memory: MemoryKind | None = None
    decay: Positive | None = None
    curve: Literal["exponential", "power"] | None = None
    precision: Positive | None = None
    floor: Positive | None = None
    relative_noise: bool | None = None
    half_life: Positive | None = None
    noise: bool | None = None
    slope: NotNegative | None = None
    echoic: Count | None = None
    alpha: Positive | None = None
    length: Count | None = None
    keep_first: bool | None = None
    window: Count | None = None
    context_words: Whole | None = None
    temperature: Positive | None = None
    revision: str | None = None
    label: Annotated[str, Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self)[1:]:
            value = getattr(self, field.name)
            if value is not None:
                object.__setattr__(self, field.name, _checked(field.name, value, field.type))
        if self.memory is not None:
            self.check_keys(self.memory)

    @classmethod
    def of(cls, model: Any) -> "Variant":
        """A model as a user names it. A path that exists is one, even if it has commas."""
        if isinstance(model, Variant):
            return model
        if not isinstance(model, str | Path):
            return cls(model)
        parts = str(model).split(",")
        existing = (count for count in range(len(parts), 1, -1) if os.path.exists(",".join(parts[:count])))  # noqa: PTH110
        name_parts = next(existing, 1)
        variant = cls.with_settings(",".join(parts[:name_parts]), parse_settings(parts[name_parts:]))
        has_settings = name_parts < len(parts)
        return dataclasses.replace(variant, label=variant.label or str(model)) if has_settings else variant

    @classmethod
    def with_settings(cls, model: Any, settings: dict[str, Any]) -> "Variant":
        keys = [field.name for field in dataclasses.fields(cls)[1:]]
        for key in settings:
            if key not in keys:
                hint = suggestion(key, keys) or f" There are {', '.join(keys)}."
                raise InputError(f"A model has no setting {key!r}.{hint}")
        return cls(model, **settings)

    @property
    def is_loaded(self) -> bool:
        return not isinstance(self.model, str | Path)

    @property
    def source(self) -> str:
        """The model's name without its settings."""
        return (self.model.name_or_path or type(self.model).__name__) if self.is_loaded else str(self.model)

    @property
    def name(self) -> str:
        """What results call it."""
        return self.label or ",".join([self.source, *spelt(self.settings())])

    def settings(self) -> dict[str, Any]:
        """Those that are given."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return {key: value for key, value in values.items() if value is not None}

    def memory_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings().items() if key in ("memory", *MEMORY_PARAMETERS)}

    def check_keys(self, kind: str) -> None:
        """Refuse a parameter that a memory of that kind lacks."""
        for key in self.memory_settings().keys() - {"memory", *MEMORY_KEYS[kind]}:
            owners = " or ".join(f"memory={name}" for name, keys in MEMORY_KEYS.items() if key in keys)
            present = "a model without a memory limit" if kind == "none" else f"memory={kind}"
            raise InputError(f"{key} does not apply to {present}. It belongs to {owners}.")

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        for key in keys:
            if key in self.settings():
                raise InputError(f"The setting {key} does not apply {reason}.")


def parse_settings(parts: Iterable[str]) -> dict[str, str]:
    """From strings of the form key=value."""
    settings = {}
    for part in parts:
        key, equals, value = part.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or not value.strip():
            braces = " A shell expands braces only where they are not quoted." if "}" in part else ""
            raise InputError(f"A setting after a model's name has the form key=value, unlike {part!r}.{braces}")
        if key in settings:
            raise InputError(f"The setting {key} is given twice.")
        settings[key] = value.strip()
    return settings


def spelt(settings: dict[str, Any]) -> list[str]:
    """As they would follow a model's name."""

    def spelling(value: Any) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)

    return [f"{key}={spelling(value)}" for key, value in settings.items()]


def _checked(key: str, value: Any, kind: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers
        value = value.tolist()
    if key in ("label", "revision"):
        value = str(value)
    elif isinstance(value, str) and value.startswith("."):
        value = f"0{value}"
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        choices = [choice for option in get_args(kind) if get_origin(option) is Literal for choice in get_args(option)]
        problem = f"It must be one of {', '.join(choices)}" if choices else str(error)
        raise InputError(f"The setting {key} cannot be {value!r}. {problem}.") from error


def as_variants(models: Any) -> list[Variant]:
    """One model, several, or a mapping from labels to models."""
    if isinstance(models, Mapping):
        variants = [dataclasses.replace(Variant.of(model), label=str(label)) for label, model in models.items()]
    elif isinstance(models, Iterable) and not isinstance(models, str):
        variants = [Variant.of(model) for model in models]
    else:
        variants = [Variant.of(models)]
    refuse_repeats([variant.name for variant in variants])
    return variants


def refuse_repeats(names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{name} is given twice. Each model needs a name or a label of its own.")
