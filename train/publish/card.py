"""Model cards. They hold settings and metrics, and no text or path from the training machine."""

import re
from typing import Any

import jinja2
from huggingface_hub import ModelCardData

from ...common.files import digest
from ...common.variants import MEMORY_KEYS
from ...configuration import LimitedMemoryConfig, TCAConfig, WMGPT2Config
from ...tabular.markup import markdown_text

CARD = "README.md"
MARK = "<!-- Written by cogformers. Remove this line to keep your edits when you push. -->"
RECORD = "training_record.json"
_ARGUMENTS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "seed", "bf16", "fp16")


def training_record(trainer: Any) -> dict[str, Any]:
    """The settings and the latest metrics of a trainer, for a card."""
    args = trainer.args
    values = args.to_dict()
    settings = {name: values[name] for name in _ARGUMENTS}
    if trainer.optimizer is not None:
        settings["optimizer"] = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    settings["batch_size"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    settings["steps"] = trainer.state.global_step
    return {"settings": settings, "metrics": latest_evaluation(trainer)}


def latest_evaluation(trainer: Any) -> dict[str, float]:
    """That of the best weights, if training has ended with them, and otherwise the last."""
    state = trainer.state
    restored = trainer.args.load_best_model_at_end and not trainer.is_in_train
    step = state.best_global_step if restored else trainer.kept_step
    evaluations = (entry for entry in reversed(state.log_history) if "eval_loss" in entry)
    return next((entry for entry in evaluations if step in (None, entry["step"])), {})


def model_card(config: dict[str, Any], record: dict[str, Any], repository: str | None) -> str:
    kind = {kind.model_type: kind for kind in (WMGPT2Config, LimitedMemoryConfig, TCAConfig)}[config["model_type"]]
    is_lm = kind is not TCAConfig
    memory = config.get("memory", "noisy")
    of_any_memory = {field for keys in MEMORY_KEYS.values() for field in keys.values()} | {"precision_penalty"}
    of_this_memory = {*MEMORY_KEYS[memory].values(), *(["precision_penalty"] if memory == "noisy" else [])}
    not_shown = (of_any_memory - of_this_memory) | {"text_config", "pretrained_encoder"}
    fields = [name for name in kind.own_fields() if name not in not_shown]
    task = "text-generation" if is_lm else "text-classification"
    header = ModelCardData(
        library_name="transformers",
        pipeline_tag=task,
        base_model=record.get("base_model"),
        tags=["cogformers", config["model_type"], "custom_code"],
    )
    timing = re.compile(r"runtime|per_second|preparation_time")
    metrics = record.get("metrics", {})
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True)
    environment.filters["text"] = markdown_text
    card = environment.get_template("card.md.jinja").render(
        header=header.to_yaml(),
        mark=MARK,
        is_lm=is_lm,
        family=config.get("text_config", {}).get("model_type"),
        memory=memory,
        is_sampled=memory in ("noisy", "fading") and config.get("memory_noise"),
        task=task,
        repository=repository if repository and re.fullmatch(r"[\w./-]+", repository) else "OWNER/NAME",
        encoder=(config.get("pretrained_encoder") or {}).get("model_type"),
        is_cross_validated="eval_folds" in metrics,
        labels=[] if is_lm else list(config.get("id2label", {}).values()),
        tables={
            "Metrics": {k: v for k, v in metrics.items() if k.startswith(("eval_", "test_")) and not timing.search(k)},
            "Training": record.get("settings", {}),
            "Model": {name: config[name] for name in fields if config.get(name) is not None},
        },
    )
    return card + _seal(card)


def _seal(card: str) -> str:
    return f"\n\n<!-- {digest([card])} -->\n"


def is_as_written(card: str) -> bool:
    """Whether nobody has edited a card since `model_card` made it."""
    body = card.rpartition("\n\n<!-- ")[0]
    return card == body + _seal(body)
