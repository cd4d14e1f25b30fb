"""The checkpoints that the working-memory paper's authors released, which are nanoGPT's, as a WMGPT2."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.hub import cached_file

from ...common.files import read_json
from ...configuration import WMGPT2Config
from ...errors import InputError, as_input_error
from ...modeling_wmgpt2 import WMGPT2ForCausalLM

TOKENIZER = "openai-community/gpt2"
VOCAB_SIZE = 50_257
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "ckpt.pt")
# A weight's name under any prefix, such as torch.compile's `_orig_mod.`
_NAME = re.compile(r"(?:^|\.)((?:wte|wpe|ln_f|lm_head|h\.\d+)\..+)$")
_MATRICES = ("attn.c_attn.weight", "attn.c_proj.weight", "mlp.c_fc.weight", "mlp.c_proj.weight")


class Stored(NamedTuple):
    tensors: dict[str, Tensor]
    settings: dict[str, Any]  # whatever was stored beside them


def is_nanogpt(config: dict[str, Any]) -> bool:
    """By the config of a folder or a repository, whose own code need then not run."""
    return "block_size" in config and "n_embd" in config


def import_checkpoint(name: str, revision: str | None = None) -> WMGPT2ForCausalLM:
    """From a `.pt` file, or a folder or repository with such weights. Sizes are read from the tensors."""
    stored = _read_file(Path(name)) if Path(name).is_file() else _read_repository(name, revision)
    weights = {}
    for key, tensor in stored.tensors.items():
        found = _NAME.search(key)
        if found is None or found[1] in weights:
            raise InputError(f"{name} is not in the authors' layout: it has a weight {key}.")
        weights[found[1]] = tensor
    if "wte.weight" not in weights and "lm_head.weight" in weights:  # safetensors keeps one of two tied weights
        weights["wte.weight"] = weights["lm_head.weight"]
    for needed in ("wte.weight", "wpe.weight", "h.0.attn.c_attn.weight", "h.0.mlp.c_fc.weight"):
        if needed not in weights:
            raise InputError(f"{name} is not in the authors' layout: it lacks {needed}.")

    with as_input_error():
        model = WMGPT2ForCausalLM(_config(name, weights, stored.settings))
    try:
        model.load_state_dict(_as_ours(weights, model))
    except RuntimeError as error:
        raise InputError(f"{name} is not in the authors' layout. {' '.join(str(error).split())[:300]}") from error
    return model.eval()


def _config(name: str, weights: dict[str, Tensor], settings: dict[str, Any]) -> WMGPT2Config:
    vocab_size, width = weights["wte.weight"].shape
    if weights["h.0.attn.c_attn.weight"].shape != (3 * width, width):
        raise InputError(f"{name} is not in the authors' layout, whose matrices are those of nn.Linear.")
    raw_decay = weights.get("h.0.attn._theta")
    heads = settings.get("n_head") if raw_decay is None else raw_decay.numel()
    if heads is None:
        raise InputError(f"{name} has neither θ nor `model_args`, so its number of heads is unknown.")
    positions = len(weights["wpe.weight"])
    penalty = settings.get("precision_lambda")
    return WMGPT2Config(
        vocab_size=vocab_size,
        n_embd=width,
        n_head=heads,
        n_layer=sum(key.endswith("attn.c_attn.weight") for key in weights),
        n_inner=len(weights["h.0.mlp.c_fc.weight"]),
        n_positions=positions,
        training_context=positions,
        bias="h.0.attn.c_attn.bias" in weights,
        activation_function="gelu",
        tie_word_embeddings=weights.get("lm_head.weight", weights["wte.weight"]).equal(weights["wte.weight"]),
        recipe="paper",
        memory_noise=raw_decay is not None,
        **({} if penalty is None else {"precision_penalty": float(penalty)}),
    )


def _as_ours(weights: dict[str, Tensor], model: WMGPT2ForCausalLM) -> dict[str, Tensor]:
    weights = dict(weights)
    state = {"lm_head.weight": weights.pop("lm_head.weight", weights["wte.weight"])}
    raw_decay = model.transformer.memory.raw_decay.detach().clone()
    if model.config.memory_noise:
        for layer in range(model.config.n_layer):
            if f"h.{layer}.attn._theta" not in weights:
                raise RuntimeError(f"Layer {layer} lacks θ.")
            raw_decay[layer] = weights.pop(f"h.{layer}.attn._theta").flatten()
    state["transformer.memory.raw_decay"] = raw_decay
    for key, tensor in weights.items():
        is_causal_mask = key.endswith(".attn.bias")
        if not is_causal_mask:
            # nn.Linear stores [outputs, inputs]. The square attn.c_proj would load untransposed without an error.
            state[f"transformer.{key}"] = tensor.T if key.endswith(_MATRICES) else tensor
    return state


def _read_file(path: Path) -> Stored:
    try:
        content: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # Unpickling other bytes can fail in any way.
        raise InputError(f"{path} is no checkpoint of plain weights. A model of transformers is a folder.") from error
    if isinstance(content, dict) and isinstance(content.get("model"), dict):
        return Stored(content["model"], {**(content.get("config") or {}), **(content.get("model_args") or {})})
    if isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values()):
        return Stored(content, {})
    raise InputError(f"{path} is not in the authors' layout: it has no `model`.")


def _read_repository(name: str, revision: str | None) -> Stored:
    for file in _WEIGHT_FILES:
        path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
        if path is not None:
            stored = _read_file(Path(path))
            config = read_json(Path(cached_file(name, "config.json", revision=revision)))
            return Stored(stored.tensors, config | stored.settings)
    raise InputError(f"{name} has none of {', '.join(_WEIGHT_FILES)}. Pass its .pt file.")
