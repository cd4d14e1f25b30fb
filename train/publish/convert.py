"""Saving a model with its settings as a checkpoint that carries its code."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig

from ...common.files import write_json, write_text
from ...common.limiting import Limiter, describe_memory
from ...common.loading import Model, Name, Tokenizer, check_vocabulary, hub_commit, load_tokenizer, model_and_tokenizer
from ...common.messages import log
from ...common.options import LoadingOptions, takes_keywords
from ...common.variants import Variant
from ...errors import InputError, option
from ...memory import abilities, memory_kind
from ..options import ConvertOptions
from . import authors
from .card import CARD, RECORD, model_card


@takes_keywords(ConvertOptions)
def convert(
    source: Any, output: str | Path, tokenizer: Name | Tokenizer | None = None, *, options: ConvertOptions
) -> Path:
    """Save a language model with its settings in a new folder, and return that.

    `source` is a name with settings, a `Variant`, or a checkpoint that the working-memory paper's authors released.
    """
    variant = Variant.of(source)
    variant.refuse(["context_words"], "to a checkpoint. Give it when you score")
    if variant.label and variant.label != str(source):
        variant.refuse(["label"], "to a checkpoint, whose name is its folder's")
    folder = Path(output)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already holds other files. Choose a new or empty folder.")

    revision = variant.revision or options.revision
    if _is_the_authors(variant, revision):
        options.refuse(["dtype"], "to the authors' checkpoints")
        model = authors.import_checkpoint(variant.source, revision)
        tokenizer = _authors_tokenizer(model, tokenizer)
    else:
        loading = LoadingOptions(revision=revision, dtype=options.dtype, device=None if variant.is_loaded else "cpu")
        model, tokenizer = model_and_tokenizer(AutoModelForCausalLM, variant.model, tokenizer, loading)

    fields = {"training_context": variant.window, "logit_temperature": variant.temperature}
    fields = {name: value for name, value in fields.items() if value is not None}
    if not variant.memory_settings() and not fields and not hasattr(model, "with_memory"):
        raise InputError(f"There is nothing to convert. Give {variant.source} a memory: {variant.source},memory=fading")
    _check_window(model, variant)
    model = Limiter(model, tokenizer).limited(variant, **fields)

    commit = None if variant.is_loaded else hub_commit(variant.source, revision)
    record = {"base_model": variant.source, "settings": {"base_model_revision": commit}} if commit else {}
    _save(model, tokenizer, record, folder)
    log.info("Saved with memory=%s.", describe_memory(model))
    return folder


def _check_window(model: Model, variant: Variant) -> None:
    """The window is saved as the training context, which a model that keeps its noise must not overstate."""
    keeps_noise = abilities(model.config).is_sampled and variant.memory in (None, memory_kind(model.config))
    if keeps_noise and variant.window and variant.window > model.config.context:
        raise InputError(
            f"The window ({variant.window}) is longer than the {model.config.context} tokens that the model was "
            "trained on, and nothing restrains its noise there."
        )


def _is_the_authors(variant: Variant, revision: str | None) -> bool:
    if variant.is_loaded or Path(variant.source).is_file():
        return not variant.is_loaded
    try:
        config, _ = PreTrainedConfig.get_config_dict(variant.source, revision=revision)
    except OSError:  # Loading it as any other model will name the cause.
        return False
    return authors.is_nanogpt(config)


def _authors_tokenizer(model: Model, tokenizer: Any) -> Tokenizer | None:
    if tokenizer is None and model.config.vocab_size < authors.VOCAB_SIZE:
        log.warning(
            "Its vocabulary is not GPT-2's, so it is saved without a tokenizer. %s adds one.", option("tokenizer")
        )
        return None
    if tokenizer is None or isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(tokenizer or authors.TOKENIZER)
    check_vocabulary(len(tokenizer), model.config.vocab_size)
    for config in (model.config, model.generation_config):
        config.bos_token_id = tokenizer.bos_token_id
        config.eos_token_id = tokenizer.eos_token_id
    return tokenizer


def _save(model: Model, tokenizer: Tokenizer | None, record: dict[str, Any], folder: Path) -> None:
    """The config comes last, so that the folder never loads in part."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".") as scratch:
        staged = Path(scratch)
        model.save_pretrained(staged)
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        write_json(staged / RECORD, record)
        write_text(staged / CARD, model_card(model.config.to_dict(), record, None))
        for file in sorted(staged.iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(folder / file.name)
