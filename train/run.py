"""The course of a training command, for either model: arguments, folder, training, saving and pushing."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..common.files import write_json, write_text
from ..common.hardware import fast_at_bf16, named_device
from ..common.loading import fingerprint, hub_commit, load_config, load_tokenizer
from ..common.messages import log, progress
from ..common.options import InputOptions, suggestion
from ..errors import InputError
from .options import TrainOptions
from .processes import on_main_process, process_count
from .publish import hub
from .publish.card import CARD, RECORD, model_card, training_record
from .run_folder import SOURCE, RunFolder

# These change how a run is read, shown or shared, and not its result, so a resumed run may change them.
_INCIDENTAL = {"push_to_hub", "public", "device", *InputOptions.__struct_fields__}
_RECORDED_APART = {"revision", "verbatim", "min_rows"}  # the first two in the hashes of the source and the data
_INCIDENTAL_ARGUMENTS = ("hub_", "logging_", "log_", "report_to", "disable_tqdm", "run_name", "save_")
_HAS_OPTION = {
    "output_dir": "--output",
    "seed": "--seed",
    "hub_token": "HF_TOKEN or `hf auth login`",
    "hub_private_repo": "--public",
    **dict.fromkeys(("push_to_hub", "hub_model_id"), "--push-to-hub"),
}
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
_SHOWN = ("loss", "perplexity", "precision_cost", "decay_mean", "accuracy", "macro_f1")

Measure = Callable[[Any, Path], dict[str, float]]  # the final metrics, from the trainer and its saved model


def check_names(options: TrainOptions, config_class: Any) -> None:
    """Refuse an unknown field of the config or of TrainingArguments, before any long work."""
    for kind, given in ((config_class, options.config), (TrainingArguments, options.arguments)):
        known = [field.name for field in dataclasses.fields(kind)]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"{kind.__name__} has no field {unknown[0]!r}.{suggestion(unknown[0], known)}")
    for name in (name for name in _HAS_OPTION if name in options.arguments):
        raise InputError(f"{name} cannot be set that way. Use {_HAS_OPTION[name]}.")
    for field, option in _SAME_AS_OPTION.items():
        if field in options.arguments | options.config:
            options.refuse([option], f"beside {field}, which takes its place")
    if options.max_steps or "max_steps" in options.arguments:
        options.refuse(["epochs"], "beside --max-steps")
    if options.tokenizer or options.from_model:
        options.refuse(["vocab_size", "min_rows"], "where no tokenizer is trained")
    if options.push_to_hub is None:
        options.refuse(["public"], "without --push-to-hub")
    if options.from_model is None:
        options.refuse(["revision"], "without --from")
    if training_device(options).index:
        raise InputError("Trainer takes the first GPU that it sees. Choose another with CUDA_VISIBLE_DEVICES.")


def training_device(options: TrainOptions) -> torch.device:
    return named_device(options.device)


def source_config(options: TrainOptions) -> Any:
    """That of the checkpoint to start from."""
    return load_config(str(options.from_model), options.trust_remote_code, options.revision)


def settings_identity(options: TrainOptions) -> dict[str, Any]:
    """The options that decide a run's result."""
    settings = {name: value for name, value in options.chosen().items() if name not in _INCIDENTAL | _RECORDED_APART}
    arguments = {name: value for name, value in options.arguments.items() if not name.startswith(_INCIDENTAL_ARGUMENTS)}
    return settings | {"seed": options.seed, "arguments": arguments}


def training_arguments(
    folder: RunFolder, options: TrainOptions, examples: int, device_batch: int, rounds: int, defaults: dict[str, Any]
) -> TrainingArguments:
    """TrainingArguments for complete options. The user's own arguments have the last word.

    Args:
        device_batch: the most examples that a device takes at once. A larger batch is accumulated.
        rounds: how many times to evaluate and save.
    """
    assert options.batch_size is not None
    count = process_count()
    if options.batch_size % count:
        raise InputError(f"The batch size, {options.batch_size}, must be a multiple of the {count} processes.")
    share = options.batch_size // count
    at_once = max(size for size in range(1, share + 1) if share % size == 0 and size <= max(device_batch, 1))
    at_once = options.arguments.get("per_device_train_batch_size", at_once)
    steps = options.max_steps or math.ceil((options.epochs or 1) * math.ceil(examples / options.batch_size))
    every = min(math.ceil(options.arguments.get("max_steps", steps) / rounds), 1000)
    device = training_device(options)
    accelerated = device.type != "cpu"
    dtype = options.dtype or ("bfloat16" if fast_at_bf16(device) and not options.arguments.get("fp16") else "float32")
    if dtype == "float16" and not accelerated:
        raise InputError("A CPU cannot train in float16. Pass --dtype bfloat16 or float32.")
    values = {
        "output_dir": str(folder.path),
        "seed": options.seed,
        "learning_rate": options.learning_rate,
        **({"max_steps": options.max_steps} if options.max_steps else {"num_train_epochs": options.epochs}),
        "per_device_train_batch_size": at_once,
        "per_device_eval_batch_size": at_once,
        "gradient_accumulation_steps": max(1, share // at_once),
        "warmup_steps": steps // 20,
        "optim": "adamw_torch_fused",
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        "use_cpu": not accelerated,
        "dataloader_pin_memory": accelerated,
        "ddp_find_unused_parameters": False,
        "logging_steps": max(1, min(steps // 20, 100)),
        "eval_strategy": "steps",
        "eval_steps": every,
        "save_steps": every,
        "save_total_limit": None if folder.keep_mark.exists() else 2,
        "report_to": "none",
        "push_to_hub": options.push_to_hub is not None,
        "hub_model_id": options.push_to_hub,
        "hub_private_repo": not options.public,
    }
    try:
        args = TrainingArguments(**values | defaults | options.arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"Invalid training arguments: {error}") from error
    if absent := set(args.report_to) - set(get_available_reporting_integrations()):
        raise InputError(f"report_to names {min(absent)!r}, which is not an installed logger.")
    if args.n_gpu > 1:  # Trainer would multiply the batch size by their number
        log.warning("Using one of %d GPUs. Start with torchrun to use them all.", args.n_gpu)
        args._n_gpu = 1
    return args


class Progress(TrainerCallback):
    """A bar on a terminal, and a line for each log. Trainer's own callbacks print to standard output."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress(total=state.max_steps, initial=state.global_step, unit="step")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        shown = [f"{name} {value:.4g}" for name, value in logs.items() if name.removeprefix("eval_") in _SHOWN]
        if shown and hasattr(self, "bar"):
            self.bar.clear()
            log.info("Step %d of %d: %s", state.global_step, state.max_steps, ", ".join(shown))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
        del self.bar


def run(
    output: str | Path,
    options: TrainOptions,
    data_identity: dict[str, Any],
    make_trainer: Callable[[RunFolder], Any],
    measure: Measure,
) -> dict[str, float]:
    """Train in a folder, or go on where the same run stopped, and return the metrics."""
    folder = RunFolder(output)
    with ExitStack() as stack:
        identity = {"data": data_identity, "min_rows": options.min_rows, **settings_identity(options)}
        if source := options.from_model:
            identity[SOURCE] = on_main_process(lambda: fingerprint(source, options.revision))
        on_main_process(lambda: stack.enter_context(folder.claimed(identity)))
        if repository := options.push_to_hub:
            on_main_process(lambda: hub.create_repository(repository, options.public))
        # Checkpoints serve only to resume, and go at the end, unless the user has ever said how to save them.
        if not {"save_strategy", "save_steps", "save_total_limit"}.isdisjoint(options.arguments):
            on_main_process(folder.keep_mark.touch)
        results = on_main_process(folder.results)
        if results is None:
            results = _train(folder, options, make_trainer(folder), measure)
        else:
            log.info("This run is already finished.")
        on_main_process(folder.tidy)
        if repository:
            revision = options.arguments.get("hub_revision")
            log.info(
                "Pushed to %s", on_main_process(lambda: hub.push(folder.path, repository, options.public, revision))
            )
    return results


def _train(folder: RunFolder, options: TrainOptions, trainer: Any, measure: Measure) -> dict[str, float]:
    for callback in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(callback)
    trainer.add_callback(Progress)
    log.info("The device is %s.", trainer.args.device)
    if checkpoint := on_main_process(folder.last_checkpoint):
        log.info("Resuming from %s", checkpoint)
        if load_tokenizer(checkpoint).get_vocab() != trainer.processing_class.get_vocab():
            raise InputError(
                f"{checkpoint} has another tokenizer. If cogformers 0.1.0 began this run, pass --min-rows 1."
            )
    results = trainer.train(checkpoint and str(checkpoint)).metrics
    staged = folder.scratch / "model"
    trainer.save_model(str(staged), _internal_call=True)
    results |= measure(trainer, staged)

    def publish() -> None:
        base = options.from_model
        record = training_record(trainer) | {"metrics": results}
        record["base_model"] = None if base is None or Path(base).exists() else base
        if record["base_model"]:
            record["settings"]["base_model_revision"] = hub_commit(record["base_model"], options.revision)
        write_json(staged / RECORD, record)
        write_text(staged / CARD, model_card(trainer.model.config.to_dict(), record, options.push_to_hub))
        trainer.state.save_to_json(str(staged / "trainer_state.json"))
        (staged / "training_args.bin").unlink()  # a pickle
        folder.publish(staged, results)

    on_main_process(publish)
    return results
