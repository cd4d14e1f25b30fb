"""Training WMGPT2 from raw text."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from filelock import FileLock
from transformers import AutoModelForCausalLM, SchedulerType, TrainingArguments, set_seed

from ...common.files import digest
from ...common.loading import check_vocabulary, load_model, load_tokenizer
from ...common.messages import log
from ...configuration import WMGPT2Config
from ...errors import InputError, as_input_error
from ...modeling_wmgpt2 import WMGPT2ForCausalLM
from ..options import ADAMW_RATES, GPT2_VOCAB_SIZE, MUON_RATES, PAPER_VOCAB_SIZE, PRESETS, PRETRAINED_LM, LMOptions
from ..processes import on_main_process, start_processes
from ..publish.card import latest_evaluation
from ..run import check_names, run, source_config, training_arguments, training_device
from ..run_folder import RunFolder
from ..sources import Sources, as_names
from ..tokenization import train_lm_tokenizer
from .corpus import collate_blocks, end_token, open_corpora
from .learned import failure, measure_learning, summary
from .trainer import WMTrainer

HELD_OUT_TOKENS = 250_000  # the most that validation takes from the training data
_OPTIMISER = {"adam_beta2": 0.95, "weight_decay": 0.1}
_PAPER_SCHEDULE = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
_COOLDOWN = 0.6  # the share of the run over which our schedule falls to 0


def train_lm(data: Sources, output: str | Path, validation: Sources = (), **options: Any) -> dict[str, float]:
    """Train WMGPT2 on text files, folders, tables or a Hub data set, save it in `output`, and return its metrics.

    The keywords are the fields of `LMOptions`. The same call resumes an interrupted run.
    """
    settings = complete(LMOptions.parse(options))
    start_processes(settings)
    metrics = fit(LMData(data, validation, settings), output, settings)
    for line in summary(metrics, frozen=settings.decay_learning_rate == 0):
        log.info("%s", line)
    if problem := failure(metrics):
        log.warning("Warning: %s", problem)
    return metrics


def _flattens_weights(options: LMOptions) -> bool:
    """Whether the run will use DeepSpeed or FSDP 1, which rule Muon out."""
    deepspeed = options.arguments.get("deepspeed") or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
    return bool(deepspeed) or (
        parse_flag_from_env("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "1") == "1"
    )


def _preset_defaults(options: LMOptions) -> dict[str, Any]:
    name = options.preset or "small"
    defaults = dict(PRESETS[name])
    defaults["recipe"] = options.recipe or defaults["recipe"]
    takes_muon = defaults["recipe"] == "ours" and "optim" not in options.arguments and not _flattens_weights(options)
    defaults["learning_rate"] = (MUON_RATES if takes_muon else ADAMW_RATES)[name]
    if "n_positions" in options.config:
        defaults["context"] = options.config["n_positions"]
    return defaults


def complete(options: LMOptions) -> LMOptions:
    """Fill in what the preset, or the checkpoint to start from, decides."""
    check_names(options, WMGPT2Config)
    if "recipe" in options.config:
        raise InputError("recipe cannot be set that way. Use --recipe.")
    if options.from_model is None:
        defaults = _preset_defaults(options)
    else:
        if options.preset or options.recipe or options.tokenizer or options.vocab_size:
            raise InputError(
                "--from decides the shape, the recipe and the tokenizer. "
                "Leave out --preset, --recipe, --tokenizer and --vocab-size."
            )
        source = source_config(options)
        if source.model_type not in ("gpt2", WMGPT2Config.model_type):
            raise InputError(f"--from takes a GPT-2 or a WMGPT2, and {options.from_model} is a {source.model_type}.")
        context = getattr(source, "training_context", None) or source.n_positions
        defaults = PRETRAINED_LM | {"context": context, "tokenizer": options.from_model}
    given = {name: value for name, value in options.to_dict().items() if value is not None}
    if "training_context" in options.config:
        defaults = defaults | {"context": options.config["training_context"]}
    if options.vocab_size:
        defaults = defaults | {"tokenizer": None}
    if options.epochs:
        defaults = defaults | {"max_steps": None}
    if options.max_steps:  # a preset's warm-up belongs to the preset's length
        defaults = defaults | {"arguments": {}}
    nested = {name: defaults.get(name, {}) | given[name] for name in ("config", "arguments")}
    options = LMOptions.parse(defaults | given | nested)
    if options.from_model is None:
        with as_input_error():
            WMGPT2Config(**{"n_positions": options.context} | _config_fields(options))
    return options


def _config_fields(options: LMOptions) -> dict[str, Any]:
    given = {
        "recipe": options.recipe,
        "training_context": options.context,
        "memory_noise": options.noise,
        "precision_penalty": options.penalty,
    }
    return options.config | {name: value for name, value in given.items() if value is not None}


class LMData:
    """The corpora of a run, and their tokenised form."""

    def __init__(self, data: Sources, validation: Sources, options: LMOptions) -> None:
        self.corpora = open_corpora(as_names(data), as_names(validation), options)
        if "train" not in self.corpora:
            raise InputError("There is no text to train on. Files named test or validation in a folder are held out.")
        self.options = options
        self.identity = on_main_process(lambda: {split: corpus.digest(split) for split, corpus in self.corpora.items()})
        if len(set(self.identity.values())) < len(self.identity):
            log.warning("The validation text is the training text, so its perplexity says nothing of new text.")

    def prepare(self, cache: Path) -> tuple[Any, Any, Any]:
        """The tokenizer, and the training and validation blocks. Whichever process comes first makes them."""
        options, length = self.options, self.options.context or 0
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "prepare.lock"):
            tokenizer = self._tokenizer(cache / "tokenizer")
            blocks = {
                split: corpus.packed(
                    tokenizer, length, cache, digest([self.identity, split, length, options.tokenizer])
                )
                for split, corpus in self.corpora.items()
            }
        train = blocks["train"]
        held_out = 0 if "validation" in blocks else max(1, min(len(train) // 20, HELD_OUT_TOKENS // length))
        if len(train) <= held_out or len(train[0]["input_ids"]) < length:
            raise InputError(
                f"The training text is too short for blocks of {length} tokens. Add text or lower --context."
            )
        if held_out:
            log.info("Validating on the last %d of %d blocks.", held_out, len(train))
            cut = len(train) - held_out
            return tokenizer, train.select(range(cut)), train.select(range(cut, len(train)))
        return tokenizer, train, blocks["validation"]

    def _tokenizer(self, folder: Path) -> Any:
        if self.options.tokenizer:
            return load_tokenizer(self.options.tokenizer, self.options.trust_remote_code, self.options.revision)
        if not folder.exists():
            log.info("Training a tokenizer.")
            partial_folder = folder.with_suffix(".partial")
            sample = self.corpora["train"].sample
            tokenizer = train_lm_tokenizer(sample, self.options.vocab_size or 0, self.options.min_rows)
            tokenizer.save_pretrained(partial_folder)
            partial_folder.rename(folder)
        return load_tokenizer(folder)


def fit(data: LMData, output: str | Path, options: LMOptions, cache: Path | None = None) -> dict[str, float]:
    """One run. Runs on the same data may share a `cache` of its tokenised form."""
    make_trainer = partial(_make_trainer, data, options, cache)
    return run(output, options, data.identity, make_trainer, partial(_final_metrics, options))


def _final_metrics(options: LMOptions, trainer: WMTrainer, saved: Path) -> dict[str, float]:
    metrics = dict(latest_evaluation(trainer))
    if metrics.pop("step", None) != trainer.state.global_step or trainer.args.load_best_model_at_end:
        metrics = trainer.evaluate()
    return metrics | on_main_process(
        lambda: measure_learning(saved, options, trainer.train_dataset, trainer.eval_dataset)
    )


def _make_trainer(data: LMData, options: LMOptions, cache: Path | None, folder: RunFolder) -> WMTrainer:
    tokenizer, train, validation = data.prepare(cache or folder.scratch / "data")
    set_seed(options.seed)
    with as_input_error():
        model = _make_model(options, tokenizer)
    if options.penalty and not model.config.memory_noise:
        raise InputError("A model without noise has no precision to penalise. Pass --noise, or leave out --penalty.")
    if not model.config.memory_noise:
        options.refuse(["decay_learning_rate"], "to a model without noise")
    check_vocabulary(model, tokenizer)
    tokenizer.model_max_length = model.config.n_positions
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(end_token(tokenizer))
    for config in (model.config, model.generation_config):
        config.pad_token_id = tokenizer.pad_token_id

    device_tokens = 8192 if training_device(options).type == "cuda" else 2048
    defaults = _OPTIMISER | ({} if "lr_scheduler_type" in options.arguments else _PAPER_SCHEDULE)
    args = training_arguments(folder, options, len(train), device_tokens // model.config.context, 5, defaults)
    if options.recipe == "ours" and options.arguments.keys().isdisjoint({"lr_scheduler_type", "lr_scheduler_kwargs"}):
        _hold_then_cool_down(args, len(train))
    log.info("Training %s parameters on %s blocks.", f"{model.num_parameters():,}", f"{len(train):,}")
    return WMTrainer(
        model,
        args,
        collate_blocks,
        train,
        validation,
        tokenizer,
        decay_learning_rate=options.decay_learning_rate,
        muon="optim" not in options.arguments,
    )


def _hold_then_cool_down(args: TrainingArguments, blocks: int) -> None:
    """Set our schedule, which must be told the run's length as the final arguments make it."""
    steps = args.max_steps
    if steps <= 0:
        blocks_a_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        steps = math.ceil(args.num_train_epochs * math.ceil(blocks / blocks_a_step))
    cooldown = min(round(_COOLDOWN * steps), steps - args.get_warmup_steps(steps))
    args.lr_scheduler_type = SchedulerType.WARMUP_STABLE_DECAY
    args.lr_scheduler_kwargs = {"num_decay_steps": max(cooldown, 0), "decay_type": "linear"}


def _make_model(options: LMOptions, tokenizer: Any) -> Any:
    fields, source = _config_fields(options), options.from_model
    if source is None:
        tokens = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
        is_papers_vocabulary = options.preset == "paper" and len(tokenizer) == GPT2_VOCAB_SIZE
        size = PAPER_VOCAB_SIZE if is_papers_vocabulary else len(tokenizer)
        return WMGPT2ForCausalLM(WMGPT2Config(**{"vocab_size": size, "n_positions": options.context} | tokens | fields))
    if source_config(options).model_type == "gpt2":
        return WMGPT2ForCausalLM.from_gpt2(source, revision=options.revision, **fields)
    model = load_model(AutoModelForCausalLM, source, revision=options.revision, **fields)
    if "initial_decay" in fields:
        model.transformer.memory.set(torch.tensor(float(model.config.initial_decay)))
    return model
