"""Register the models with the Auto classes, and load any model or tokenizer by name, safely."""

import hashlib
import sys
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeAlias

import tokenizers
import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file
from transformers.utils.hub import cached_file, extract_commit_hash

from ..configuration import LimitedMemoryConfig, TCAConfig, WMGPT2Config
from ..errors import InputError, option
from ..modeling_common import no_conversion_on_the_hub
from ..modeling_limited import LimitedMemoryForCausalLM, LimitedMemoryModel
from ..modeling_tca import TCAForSequenceClassification, TCAModel
from ..modeling_wmgpt2 import WMGPT2ForCausalLM, WMGPT2Model
from .files import read_json
from .hardware import named_device
from .options import LoadingOptions

Config: TypeAlias = PreTrainedConfig
Model: TypeAlias = PreTrainedModel
Tokenizer: TypeAlias = PreTrainedTokenizerBase
Name: TypeAlias = str | Path  # a folder, or a name on the Hub

END_OF_TEXT = "<|endoftext|>"

AutoConfig.register(WMGPT2Config.model_type, WMGPT2Config, exist_ok=True)
AutoConfig.register(TCAConfig.model_type, TCAConfig, exist_ok=True)
AutoConfig.register(LimitedMemoryConfig.model_type, LimitedMemoryConfig, exist_ok=True)
AutoModel.register(LimitedMemoryConfig, LimitedMemoryModel, exist_ok=True)
AutoModelForCausalLM.register(LimitedMemoryConfig, LimitedMemoryForCausalLM, exist_ok=True)
AutoModel.register(WMGPT2Config, WMGPT2Model, exist_ok=True)
AutoModel.register(TCAConfig, TCAModel, exist_ok=True)
AutoModelForCausalLM.register(WMGPT2Config, WMGPT2ForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(TCAConfig, TCAForSequenceClassification, exist_ok=True)


def _load(auto_class: Any, what: str, name: Name, trust_remote_code: bool, **options: Any) -> Any:
    if options.get("revision") is not None and Path(name).exists():
        raise InputError(f"{name} is a folder, which has no revisions. Leave out {option('revision')}.")
    try:
        with no_conversion_on_the_hub():
            return auto_class.from_pretrained(str(name), trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        if "trust_remote_code" in str(error):
            remedy = option("trust_remote_code", True)
            raise InputError(f"{name} needs its own code to run. If you trust it, pass {remedy}.") from error
        raise InputError(f"Cannot load {what} from {name}: {str(error).strip().splitlines()[0]}") from error


def load_config(name: Name, trust_remote_code: bool = False, revision: str | None = None) -> Config:
    return _load(AutoConfig, "a model", name, trust_remote_code, revision=revision)


def load_base_config(name: Name, options: LoadingOptions) -> Config:
    """A model's config or, for an adapter, that of the model under it."""
    try:
        return load_config(name, options.trust_remote_code, options.revision)
    except InputError:
        if (adapter := find_adapter_config_file(str(name), revision=options.revision)) is None:
            raise
        return load_config(read_json(Path(adapter))["base_model_name_or_path"], options.trust_remote_code)


def load_tokenizer(name: Name, trust_remote_code: bool = False, revision: str | None = None) -> Tokenizer:
    tokenizer = _load(AutoTokenizer, "a tokenizer", name, trust_remote_code, revision=revision)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer.json. Save a fast tokenizer beside the model.")
    return tokenizer


def load_model(auto_class: Any, name: Name, trust_remote_code: bool = False, **options: Any) -> Model:
    """A model, by default in fp32. A weight that the checkpoint lacks is an error, not a random number."""
    may_mismatch = options.get("ignore_mismatched_sizes")
    fixed = {"weights_only": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = _load(auto_class, "a model", name, trust_remote_code, **{"dtype": torch.float32} | options | fixed)
    missing = sorted(report["missing_keys"])
    if missing:
        raise InputError(f"{name} is not a complete {type(model).__name__}: it lacks {missing[0]}.")
    if report["mismatched_keys"] and not may_mismatch:
        weight, stored, wanted = min(report["mismatched_keys"])
        raise InputError(f"The config of {name} does not fit its weights: {weight} is {[*stored]}, not {[*wanted]}.")
    return model


def hub_commit(name: Name, revision: str | None = None) -> str | None:
    """The commit that a revision of a model on the Hub stands for, or None for a folder."""
    if Path(name).exists():
        return None
    adapter = find_adapter_config_file(str(name), revision=revision)
    return extract_commit_hash(adapter or cached_file(str(name), "config.json", revision=revision), None)


def fingerprint(name: Name, revision: str | None = None) -> str | None:
    """Something that changes whenever a checkpoint does."""
    if not Path(name).exists():
        return hub_commit(name, revision)
    total = hashlib.sha256()
    for pattern in ("config.json", "tokenizer.json", "*.safetensors", "pytorch_model*.bin"):
        for path in sorted(Path(name).glob(pattern)):
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]


def model_and_tokenizer(
    auto_class: Any, model: Name | Model, tokenizer: Name | Tokenizer | None, options: LoadingOptions
) -> tuple[Model, Tokenizer]:
    """Load what is given by name. The tokenizer defaults to the model's, at the model's revision."""
    trusted = options.trust_remote_code
    if isinstance(model, str | Path):
        device = named_device(options.device)
        model = load_model(auto_class, model, trusted, revision=options.revision, dtype=options.dtype).to(device)
    elif options.revision or options.device or options.dtype not in ("float32", dtype_name(model.dtype)):
        raise InputError("revision, device and dtype say how to load a model, and this one is loaded already.")
    if isinstance(tokenizer, str | Path):
        return model, load_tokenizer(tokenizer, trusted)
    if tokenizer is not None:
        return model, tokenizer
    if not model.name_or_path:
        raise InputError("This model was not loaded from a checkpoint, so pass its tokenizer too.")
    return model, load_tokenizer(model.name_or_path, trusted, options.revision)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plain_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """The fast tokenizer under a tokenizer, set not to pad or truncate, and to read `<|endoftext|>` as text.

    transformers sets all three anew on each call, so the tokenizer's own behaviour does not change.
    """
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    return backend


def end_token(tokenizer: Tokenizer) -> int | None:
    """The token that ends a text."""
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def position_limit(config: Config) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def check_vocabulary(tokenizer_size: int, model_size: int) -> None:
    if tokenizer_size > model_size:
        raise InputError(f"The tokenizer has {tokenizer_size:,} tokens, and the model only {model_size:,}.")


def damage(weights: Path) -> str | None:
    """What is wrong with a safetensors file, if anything."""
    try:
        with safe_open(weights, "numpy"):
            return None
    except SafetensorError as error:
        return str(error)
