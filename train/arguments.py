"""From a recipe to TrainingArguments."""

import math
from typing import Any

from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..common.messages import log
from ..errors import InputError
from .processes import process_count
from .recipe import Recipe, Schedule
from .run_folder import RunFolder

MOST_STEPS_BETWEEN_SAVES = 1000


def training_arguments(
    recipe: Recipe,
    schedule: Schedule,
    folder: RunFolder,
    examples: int,
    device_batch: int,
    evaluations: int,
    defaults: dict[str, Any],
) -> TrainingArguments:
    """
    Args:
        examples: how many the training data has.
        device_batch: the most examples that a device takes at once. A larger batch is accumulated.
        evaluations: how many times to evaluate and save.
        defaults: the model's own values of any fields. The user's have the last word.
    """
    processes = process_count()
    if schedule.batch_size % processes:
        raise InputError(f"The batch size, {schedule.batch_size}, must be a multiple of the {processes} processes.")
    share = schedule.batch_size // processes
    largest_divisor = max(size for size in range(1, max(device_batch, 1) + 1) if share % size == 0)
    at_once = recipe.arguments.get("per_device_train_batch_size", largest_divisor)
    steps = schedule.max_steps or math.ceil(schedule.epochs * math.ceil(examples / schedule.batch_size))
    every = min(math.ceil(recipe.arguments.get("max_steps", steps) / evaluations), MOST_STEPS_BETWEEN_SAVES)
    length = {"max_steps": schedule.max_steps} if schedule.max_steps else {"num_train_epochs": schedule.epochs}
    values = {
        "output_dir": str(folder.path),
        "seed": recipe.options.seed,
        "learning_rate": schedule.learning_rate,
        **length,
        "per_device_train_batch_size": at_once,
        "per_device_eval_batch_size": at_once,
        "gradient_accumulation_steps": max(1, share // at_once),
        "warmup_steps": steps // 20,
        "optim": "adamw_torch_fused",
        "bf16": recipe.dtype == "bfloat16",
        "fp16": recipe.dtype == "float16",
        "use_cpu": recipe.device.type == "cpu",
        "dataloader_pin_memory": recipe.device.type != "cpu",
        "ddp_find_unused_parameters": False,
        "logging_steps": max(1, min(steps // 20, 100)),
        "eval_strategy": "steps",
        "eval_steps": every,
        "save_steps": every,
        "save_total_limit": None if folder.keep_mark.exists() else 2,
        "report_to": "none",
        "push_to_hub": recipe.options.push_to_hub is not None,
        "hub_model_id": recipe.options.push_to_hub,
        "hub_private_repo": not recipe.options.public,
    }
    try:
        args = TrainingArguments(**values | defaults | recipe.arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"Invalid training arguments: {error}") from error
    absent = set(args.report_to) - set(get_available_reporting_integrations())
    if absent:
        raise InputError(f"report_to names {min(absent)!r}, which is not an installed logger.")
    if args.n_gpu > 1:  # Trainer would multiply the batch size by their number.
        log.warning("Using one of %d GPUs. Start with torchrun to use them all.", args.n_gpu)
        args._n_gpu = 1
    return args
