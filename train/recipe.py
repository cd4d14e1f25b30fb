"""A run's options, resolved once into what the run will do. Each model adds its own fields."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ..common.hardware import fast_at_bf16, named_device
from ..common.loading import Config, Model, Tokenizer, fingerprint, hub_commit, load_config, load_model, load_tokenizer
from ..common.options import InputOptions, suggestion
from ..common.variants import Variant
from ..errors import InputError, option
from .options import TrainOptions

# These change how a run is read, shown or shared, and not its result, so a resumed run may change them.
_INCIDENTAL = {"push_to_hub", "public", "device", *InputOptions.__struct_fields__}
_INCIDENTAL_ARGUMENTS = ("hub_", "logging_", "log_", "report_to", "disable_tqdm", "run_name", "save_")
_RECORDED_APART = {"revision", "verbatim", "min_rows"}  # the first two in the hashes of the source and the data

# Fields of TrainingArguments that only the option may set.
_RESERVED = {
    "output_dir": "output",
    "seed": "seed",
    "hub_private_repo": "public",
    "push_to_hub": "push_to_hub",
    "hub_model_id": "push_to_hub",
}
# Fields of TrainingArguments or of a config that may take an option's place.
_SAME_AS_OPTION = {
    "learning_rate": "learning_rate",
    "max_steps": "max_steps",
    "num_train_epochs": "epochs",
    "bf16": "dtype",
    "fp16": "dtype",
    "use_cpu": "device",
    "precision_penalty": "penalty",
    "memory_noise": "noise",
    "training_context": "context",
}


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run starts from."""

    name: str
    revision: str | None
    config: Config
    trust_remote_code: bool = False
    variant: Variant = field(default_factory=lambda: Variant(""))  # the settings that came with its name

    @classmethod
    def of(cls, options: TrainOptions) -> "Start | None":
        if options.from_model is None:
            return None
        variant = Variant.of(options.from_model)
        variant.refuse(["context_words", "temperature"], "to training. Give it when you score")
        if variant.label != options.from_model:
            variant.refuse(["label"], "to training")
        if variant.revision:
            options.refuse(["revision"], "beside a revision in the model's name")
        revision = variant.revision or options.revision
        config = load_config(variant.source, options.trust_remote_code, revision)
        return cls(variant.source, revision, config, options.trust_remote_code, variant)

    def model(self, auto_class: Any, **fields: Any) -> Model:
        return load_model(auto_class, self.name, revision=self.revision, **fields)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.name, self.trust_remote_code, self.revision)

    def fingerprint(self) -> str | None:
        return fingerprint(self.name, self.revision)

    def hub_commit(self) -> str | None:
        """None for a folder, whose path must not reach a card."""
        return None if Path(self.name).exists() else hub_commit(self.name, self.revision)


@dataclass(frozen=True)
class Schedule:
    batch_size: int  # examples in a step, over all processes
    learning_rate: float
    epochs: float
    max_steps: int  # 0 leaves the length to `epochs`


@dataclass(frozen=True)
class Recipe:
    options: TrainOptions  # as the user gave them: for the seed, for reading files and for pushing
    start: Start | None
    device: torch.device
    dtype: str
    arguments: dict[str, Any]  # of TrainingArguments, which have the last word
    identity: dict[str, Any]  # what tells this run's settings from another's

    def unsaid(self) -> dict[str, Any]:
        """What a run of format 1 did without saying so, such that it still answers to the command that made it."""
        return {"min_rows": 1 if "min_rows" in self.options.chosen() else self.options.min_rows}


def check_options(options: TrainOptions, config_class: type) -> None:
    """Refuse what is unknown, set in the wrong way, or would be ignored, before any long work."""
    for kind, given in ((config_class, options.config), (TrainingArguments, options.arguments)):
        known = [known_field.name for known_field in dataclasses.fields(kind)]
        for name in given:
            if name not in known:
                raise InputError(f"{kind.__name__} has no field {name!r}.{suggestion(name, known)}")
    if "hub_token" in options.arguments:
        raise InputError("hub_token cannot be set that way. Use HF_TOKEN or `hf auth login`.")
    for name, keyword in _RESERVED.items():
        if name in options.arguments:
            raise InputError(f"{name} cannot be set that way. Use {option(keyword)}.")
    for name, keyword in _SAME_AS_OPTION.items():
        if name in options.arguments | options.config:
            options.refuse([keyword], f"beside {name}, which takes its place")
    if options.max_steps or "max_steps" in options.arguments:
        options.refuse(["epochs"], f"beside {option('max_steps')}")
    if options.from_model:
        options.refuse(["tokenizer"], f"beside {option('from_model')}, which decides the tokenizer")
    else:
        options.refuse(["revision"], f"without {option('from_model')}")
    if options.tokenizer or options.from_model:
        options.refuse(["vocab_size", "min_rows"], "where no tokenizer is trained")
    if options.push_to_hub is None:
        options.refuse(["public"], f"without {option('push_to_hub')}")


def training_device(options: TrainOptions) -> torch.device:
    device = named_device("cpu" if options.arguments.get("use_cpu") else options.device)
    if device.index:
        raise InputError("Trainer takes the first GPU that it sees. Choose another with CUDA_VISIBLE_DEVICES.")
    return device


def training_dtype(options: TrainOptions, device: torch.device) -> str:
    if options.dtype == "float16" and device.type == "cpu":
        raise InputError(f"A CPU cannot train in float16. Pass {option('dtype', 'bfloat16')}, or leave it out.")
    if options.dtype is not None:
        return options.dtype
    return "bfloat16" if fast_at_bf16(device) and not options.arguments.get("fp16") else "float32"


def settings_identity(options: TrainOptions) -> dict[str, Any]:
    """The options that decide a run's result. Run folders and studies store this, so its form must stay."""
    settings = {name: value for name, value in options.chosen().items() if name not in _INCIDENTAL | _RECORDED_APART}
    arguments = {name: value for name, value in options.arguments.items() if not name.startswith(_INCIDENTAL_ARGUMENTS)}
    return settings | {"seed": options.seed, "arguments": arguments}
