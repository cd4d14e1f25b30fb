"""Register the models with the Auto classes, and load any model or tokenizer by name, safely."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from .configuration import TCAConfig, WMGPT2Config
from .errors import InputError
from .hardware import default_device
from .modeling_tca import TCAForSequenceClassification, TCAModel
from .modeling_wmgpt2 import WMGPT2ForCausalLM, WMGPT2Model

AutoConfig.register(WMGPT2Config.model_type, WMGPT2Config, exist_ok=True)
AutoConfig.register(TCAConfig.model_type, TCAConfig, exist_ok=True)
AutoModel.register(WMGPT2Config, WMGPT2Model, exist_ok=True)
AutoModel.register(TCAConfig, TCAModel, exist_ok=True)
AutoModelForCausalLM.register(WMGPT2Config, WMGPT2ForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(TCAConfig, TCAForSequenceClassification, exist_ok=True)


def _load(auto_class: Any, what: str, name: str | Path, trust_remote_code: bool, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(str(name), trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} needs its own code to run. If you trust it, pass --trust-remote-code.") from error
        raise InputError(f"Cannot load {what} from {name}: {str(error).strip().splitlines()[0]}") from error


def load_config(name: str | Path, trust_remote_code: bool = False) -> Any:
    return _load(AutoConfig, "a model", name, trust_remote_code)


def load_tokenizer(name: str | Path, trust_remote_code: bool = False) -> Any:
    tokenizer = _load(AutoTokenizer, "a tokenizer", name, trust_remote_code)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer.json. Save a fast tokenizer beside the model.")
    return tokenizer


def load_model(auto_class: Any, name: str | Path, trust_remote_code: bool = False, **options: Any) -> Any:
    """A model in fp32, from safetensors. A weight that the checkpoint lacks is an error, not a random number."""
    options |= {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
    model, report = _load(auto_class, "a model", name, trust_remote_code, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is not a whole {type(model).__name__}: it lacks {missing[0]}.")
    return model


def model_and_tokenizer(
    auto_class: Any, model: Any, tokenizer: Any = None, trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """Load what is given by name, onto the accelerator if there is one. The tokenizer defaults to the model's."""
    if isinstance(model, str | Path):
        tokenizer = model if tokenizer is None else tokenizer
        model = load_model(auto_class, model, trust_remote_code).to(default_device())
    if tokenizer is None and not model.name_or_path:
        raise InputError("This model was not loaded from a checkpoint, so pass its tokenizer too.")
    tokenizer = model.name_or_path if tokenizer is None else tokenizer
    return model, load_tokenizer(tokenizer, trust_remote_code) if isinstance(tokenizer, str | Path) else tokenizer


def plain_backend(tokenizer: Any) -> Any:
    """The fast tokenizer under a tokenizer, set not to pad or cut, and to read `<|endoftext|>` and its like as text.

    transformers sets all three anew on each call, so the tokenizer's own behaviour does not change.
    """
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    return backend


def check_vocabulary(model: Any, tokenizer: Any) -> None:
    if len(tokenizer) > (size := model.config.get_text_config().vocab_size):
        raise InputError(f"The tokenizer has {len(tokenizer):,} tokens, and the model only {size:,}.")
