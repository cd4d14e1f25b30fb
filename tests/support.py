"""Small models, made-up data and other things that several test files use."""

import random
import socket
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pandas as pd
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from cogformers import (
    LimitedMemoryForCausalLM,
    TCAConfig,
    TCAForSequenceClassification,
    WMGPT2Config,
    WMGPT2ForCausalLM,
)
from cogformers.cli.app import run

TESTS = Path(__file__).parent
COMMAND = Path(sys.executable).with_name("cogformers")
GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
FP32 = {"bf16": False}
LM_OPTIONS = {
    "preset": "tiny",
    "config": {"n_embd": 32, "n_head": 2},
    "context": 32,
    "vocab_size": 400,
    "min_rows": 1,
    "batch_size": 8,
    "max_steps": 6,
}
CLASSIFIER_OPTIONS = {"config": {"hidden_size": 32, "intermediate_size": 64}, "max_length": 32, "max_steps": 6}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24}
ATTENTION = SIZES | {"num_attention_heads": 2, "max_position_embeddings": 64}
GROUPED = ATTENTION | {"num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64},
    "gpt_neox": ATTENTION,
    "opt": ATTENTION | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"attn_logit_softcapping": 0.1, "query_pre_attn_scalar": 1},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "xglm": {"d_model": 16, "num_layers": 2, "attention_heads": 2, "ffn_dim": 24},
    "mamba": SIZES | {"state_size": 4},
    "rwkv": SIZES | {"attention_hidden_size": 16, "rescale_every": 1, "context_length": 64},
}
ENCODER = ATTENTION | {"num_hidden_layers": 1, "max_position_embeddings": 34}
ENCODERS = {
    "bert": ENCODER,
    "roberta": ENCODER | {"type_vocab_size": 1},
    "xlm-roberta": ENCODER | {"type_vocab_size": 1},
    "mpnet": ENCODER,
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 34},
}


def random_encoder(kind="bert"):
    """With a masked-language head and no pooler, as most are published."""
    config = AutoConfig.for_model(kind, **ENCODERS[kind], vocab_size=400, initializer_range=0.2)
    return AutoModelForMaskedLM.from_config(config)


def random_model(kind="gpt2", auto=AutoModelForCausalLM, **fields):
    tokens = {"vocab_size": 400, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    model = auto.from_config(AutoConfig.for_model(kind, **ARCHITECTURES[kind] | tokens | fields))
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.3)
    return model.eval()


def tiny_wrapped(kind="llama", **fields):
    return LimitedMemoryForCausalLM.from_model(random_model(kind), **fields)


def tiny_lm(**fields):
    shape = {"vocab_size": 50, "n_positions": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    shape["recipe"] = "paper"  # whose noise is loud from the start
    return WMGPT2ForCausalLM(WMGPT2Config(**shape | fields)).eval()


def tiny_classifier(fitted=True, **fields):
    shape = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "num_labels": 3}
    shape |= {"max_position_embeddings": 24, "initializer_range": 0.2}
    shape |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = TCAForSequenceClassification(TCAConfig(**shape | fields)).eval()
    if fitted:
        model.fit_idf([range(1, 3 + row) for row in range(45)])
        model.calibrate([0.5, 0.8])
    return model


def prose(characters=30_000):
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:characters]


def reviews(count, seed=0):
    """Made-up reviews, whose label one word gives away."""
    rng = random.Random(seed)
    words = {"good": ["great", "lovely", "superb"], "bad": ["awful", "dreary", "poor"]}
    filler = ["the", "film", "plot", "was", "really", "cast", "and", "a", "café", "story"]
    rows = []
    for index in range(count):
        label = ("good", "bad")[index % 2]
        text = [rng.choice(words[label]), *rng.choices(filler, k=rng.randint(2, 9))]
        rows.append({"text": " ".join(rng.sample(text, len(text))), "label": label})
    return pd.DataFrame(rows)


def python(*arguments, check=True, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0 or not check, result.stderr[-3000:]
    return result


def assert_same_weights(first, second):
    from safetensors.torch import load_file

    weights = (load_file(Path(folder) / "model.safetensors") for folder in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def torchrun(*arguments, **options):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return python(*launcher, f"--master-port={port}", *arguments, **options)


def flags(options):
    """Python keywords as command-line options."""
    result = []
    for name, value in options.items():
        for item in [f"{key}={entry}" for key, entry in value.items()] if isinstance(value, dict) else [value]:
            result += ["--set" if name == "arguments" else f"--{name.replace('_', '-')}", str(item)]
    return result


def cli(*arguments):
    """Run a command in this process."""
    run([str(argument) for argument in arguments])


def read_tsv(source):
    return pd.read_csv(source, sep="\t", keep_default_na=False, na_values=[""])


def write_study(folder, **fields):
    reviews(60).to_csv(folder / "train.csv")
    reviews(20, seed=1).to_csv(folder / "test.csv")
    study = {"task": "classifier", "datasets": {"<a>/..": {"data": "train.csv", "test": "test.csv"}}, "seeds": [0, 1]}
    study |= {"conditions": ["sa", "tca-rms-fixed"], "settings": CLASSIFIER_OPTIONS}
    study |= {"metrics": ["accuracy"]} | fields  # Each further metric costs two figures.
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    return folder / "study.yaml"
