"""The presets of `train lm`, and what they and the user's options come to."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from accelerate.utils import parse_flag_from_env

from ...common.files import read_json, require_file
from ...common.limiting import memory_fields
from ...common.variants import MEMORY_KEYS, Variant, parse_settings
from ...configuration import LimitedMemoryConfig, MemoryConfig, WMGPT2Config
from ...errors import InputError, as_input_error, option
from ..recipe import Recipe, Schedule, Start, check_options, settings_identity, training_device, training_dtype
from .options import LMOptions


@dataclass(frozen=True, kw_only=True)
class Preset:
    """What each option is when the user does not say."""

    shape: dict[str, Any] = field(default_factory=dict)
    recipe: str | None = None
    context: int
    tokenizer: str | None = None  # by name, or else one of `vocab_size` tokens is trained
    vocab_size: int | None = None
    batch_size: int
    adamw_rate: float
    muon_rate: float
    epochs: float | None = None
    max_steps: int | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # These belong to the preset's own length.


PRESETS = {
    "tiny": Preset(
        shape={"n_layer": 2, "n_head": 4, "n_embd": 128},
        recipe="ours",
        context=128,
        vocab_size=4096,
        batch_size=16,
        adamw_rate=3e-3,
        muon_rate=1.2e-2,
        epochs=1.0,
    ),
    "small": Preset(
        shape={"n_layer": 6, "n_head": 6, "n_embd": 384},
        recipe="ours",
        context=256,
        vocab_size=16384,
        batch_size=16,
        adamw_rate=1e-3,
        muon_rate=5e-3,
        epochs=3.0,
    ),
    "paper": Preset(
        shape={"n_layer": 12, "n_head": 12, "n_embd": 768, "bias": False, "activation_function": "gelu"},
        recipe="paper",
        context=512,
        tokenizer="openai-community/gpt2",
        batch_size=128,
        adamw_rate=6e-4,
        muon_rate=2e-3,
        max_steps=16_000,
        arguments={"warmup_steps": 500},
    ),
}


FINE_TUNING_CONTEXT = 1024  # at most, for a family other than GPT-2


def _fine_tuning(start: Start) -> Preset:
    positions = getattr(start.config.get_text_config(), "max_position_embeddings", None) or FINE_TUNING_CONTEXT
    if start.config.model_type not in ("gpt2", WMGPT2Config.model_type):
        positions = min(positions, FINE_TUNING_CONTEXT)
    context = getattr(start.config, "training_context", None) or positions
    return Preset(context=context, tokenizer=start.name, batch_size=8, adamw_rate=5e-5, muon_rate=5e-5, epochs=1.0)


@dataclass(frozen=True)
class LMRecipe(Recipe):
    options: LMOptions
    schedule: Schedule
    context: int
    tokenizer: str | None  # None trains one of `vocab_size` tokens
    vocab_size: int
    model_fields: dict[str, Any]  # of the config, over its defaults or over those of the start
    limit: Variant | None  # the settings of its memory, if any are given
    memory: str  # the kind that the model will have, or "none"
    may_take_muon: bool
    cools_down: bool  # whether it has our schedule of the learning rate, and not a cosine


def resolve(options: LMOptions) -> LMRecipe:
    start = Start.of(options)
    limit = _limit(options, start)
    family = WMGPT2Config.model_type if start is None else start.config.model_type
    is_wmgpt2 = family == WMGPT2Config.model_type or (family == "gpt2" and limit is None)
    check_options(options, WMGPT2Config if is_wmgpt2 else LimitedMemoryConfig)
    for name in options.config.keys() & {"recipe", "memory"}:
        raise InputError(f"{name} cannot be set that way. Use {option(name)}.")
    memory_kind = _memory_kind(options, start, limit)
    if options.penalty and memory_kind != "noisy":
        remedy = f"Give it one, or leave out {option('penalty')}."
        raise InputError(f"A model without the noisy memory has no precision to penalise. {remedy}")
    if start is None:
        preset = PRESETS[options.preset or "small"]
    else:
        options.refuse(["preset", "recipe"], f"beside {option('from_model')}, which decides the shape and the recipe")
        preset = _fine_tuning(start)

    recipe = options.recipe or preset.recipe
    may_take_muon = "optim" not in options.arguments and not _flattens_weights(options)
    window = None if start is None else start.variant.window
    if window:
        options.refuse(["context"], "beside a window in the model's name")
    context = options.context or options.config.get("training_context") or window
    if start is None:
        context = context or options.config.get("n_positions")
    filled = options.replace(
        config=preset.shape | options.config,
        recipe=recipe,
        context=context or preset.context,
        tokenizer=options.tokenizer or (None if options.vocab_size else preset.tokenizer),
        vocab_size=options.vocab_size or preset.vocab_size,
        batch_size=options.batch_size or preset.batch_size,
        learning_rate=options.learning_rate
        or (preset.muon_rate if recipe == "ours" and may_take_muon else preset.adamw_rate),
        epochs=options.epochs or preset.epochs,
        max_steps=options.max_steps or (None if options.epochs else preset.max_steps),
        arguments=options.arguments if options.max_steps else preset.arguments | options.arguments,
    )
    assert filled.batch_size and filled.learning_rate and filled.context

    named_fields = {
        "recipe": recipe,
        "training_context": filled.context,
        "memory_noise": options.noise,
        "precision_penalty": options.penalty,
    }
    model_fields = filled.config | {name: value for name, value in named_fields.items() if value is not None}
    if start is None:
        memory = {} if limit is None else memory_fields(limit, "noisy", is_pretrained=False)
        model_fields = {"n_positions": filled.context} | memory | model_fields
        with as_input_error():
            WMGPT2Config(**model_fields)

    device = training_device(options)
    return LMRecipe(
        options=options,
        start=start,
        device=device,
        dtype=training_dtype(options, device),
        arguments=filled.arguments,
        identity=settings_identity(filled),
        schedule=Schedule(filled.batch_size, filled.learning_rate, filled.epochs or 1, filled.max_steps or 0),
        context=filled.context,
        tokenizer=filled.tokenizer,
        vocab_size=filled.vocab_size or 0,
        model_fields=model_fields,
        limit=limit,
        memory=memory_kind,
        may_take_muon=may_take_muon,
        cools_down=recipe == "ours" and not {"lr_scheduler_type", "lr_scheduler_kwargs"} & options.arguments.keys(),
    )


def _limit(options: LMOptions, start: Start | None) -> Variant | None:
    """The settings of the memory, from their option or from the start's name."""
    limit = None
    if start is not None and start.variant.memory_settings():
        options.refuse(["memory"], "beside a memory in the model's name")
        limit = start.variant
    elif options.memory is not None:
        first, *others = options.memory.split(",")
        limit = Variant.with_settings("", parse_settings([first if "=" in first else f"memory={first}", *others]))
        limit.refuse(limit.settings().keys() - limit.memory_settings().keys(), f"to {option('memory')}")
    if limit is None:
        return None
    if limit.memory is None and start is not None and not isinstance(start.config, MemoryConfig):
        limit = replace(limit, memory="noisy")
    if limit.memory == "none" or limit.noise is not None:
        options.refuse(["noise"], "beside a memory that says so itself")
    fields = {key: field for keys in MEMORY_KEYS.values() for key, field in keys.items()}
    for key in limit.memory_settings().keys() - {"memory"}:
        if fields[key] in options.config:
            raise InputError(f"{key} is given twice: with the memory, and as {fields[key]} in {option('config')}.")
    return limit


def _memory_kind(options: LMOptions, start: Start | None, limit: Variant | None) -> str:
    """What the start's memory and the options come to."""
    stored = start.config if start is not None and isinstance(start.config, MemoryConfig) else WMGPT2Config()
    limit = limit or Variant("")
    kind = limit.memory or stored.memory
    if kind in ("alibi", "fleeting"):
        options.refuse(["noise"], f"to the {kind} memory, which draws none. `none` is the memory without a limit")
    if kind != "noisy":
        return kind
    by_default = limit.memory == "noisy" or stored.memory_noise
    choices = (options.noise, options.config.get("memory_noise"), limit.noise, by_default)
    has_noise = next(choice for choice in choices if choice is not None)
    return "noisy" if has_noise else "none"


def _flattens_weights(options: LMOptions) -> bool:
    """Whether the run will use DeepSpeed or FSDP 1, which rule Muon out."""
    if options.arguments.get("deepspeed") or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return True
    if options.arguments.get("fsdp"):
        settings = options.arguments.get("fsdp_config") or {}
        settings = settings if isinstance(settings, dict) else read_json(require_file(settings))
        return int(settings.get("version", 2)) == 1
    return parse_flag_from_env("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "1") == "1"
