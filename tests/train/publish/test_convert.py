import json

import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import save_file
from support import cli, random_model
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogformers.analysis import surprisal
from cogformers.errors import InputError
from cogformers.train import convert

WIDTH, HEADS, LAYERS, POSITIONS = 12, 3, 2, 16


def authors_weights(vocab_size=50, bias=False, noisy=True):
    weights = {"wte.weight": torch.randn(vocab_size, WIDTH), "wpe.weight": torch.randn(POSITIONS, WIDTH)}
    shapes = {"ln_f": [WIDTH]}
    for layer in range(LAYERS):
        block = {"ln_1": [WIDTH], "attn.c_attn": [3 * WIDTH, WIDTH], "attn.c_proj": [WIDTH, WIDTH], "ln_2": [WIDTH]}
        block |= {"mlp.c_fc": [4 * WIDTH, WIDTH], "mlp.c_proj": [WIDTH, 4 * WIDTH]}
        shapes |= {f"h.{layer}.{name}": shape for name, shape in block.items()}
        weights[f"h.{layer}.attn.bias"] = torch.ones(1, 1, POSITIONS, POSITIONS).tril()
        if noisy:
            weights[f"h.{layer}.attn._theta"] = torch.randn(HEADS)
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = torch.randn(shape) / 2
        if bias:
            weights[f"{name}.bias"] = torch.randn(shape[0])
    return weights


def save_as_the_authors(path, weights, prefix="_orig_mod."):
    state = {f"{prefix}transformer.{name}": weight for name, weight in weights.items()}
    state[f"{prefix}lm_head.weight"] = weights["wte.weight"]
    sizes = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "block_size": POSITIONS}
    torch.save({"model": state, "model_args": sizes, "config": {"precision_lambda": 0.1}, "iter_num": 7}, path)
    return path


def independent_logits(weights, ids):
    """The paper's model a head at a time, with ε = 1."""

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, [WIDTH], weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    x = weights["wte.weight"][ids] + weights["wpe.weight"][: len(ids)]
    n = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
    for layer in range(LAYERS):
        q, k, v = (
            part.chunk(HEADS, 1) for part in linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x)).chunk(3, 1)
        )
        heads = []
        for head in range(HEADS):
            a = (q[head] @ k[head].T / 2).masked_fill(n < 0, -torch.inf).softmax(1)
            heads.append(a @ v[head])
            if f"h.{layer}.attn._theta" in weights:
                tau = 1e4 * torch.exp(-F.softplus(weights[f"h.{layer}.attn._theta"][head]) * n.clamp(min=0))
                heads[-1] += (a**2 / (tau + 1e-4)).sum(1, keepdim=True).sqrt()
        x = x + linear(f"h.{layer}.attn.c_proj", torch.cat(heads, 1))
        x = x + linear(f"h.{layer}.mlp.c_proj", F.gelu(linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T


@pytest.mark.parametrize(
    ("bias", "noisy", "prefix"), [(False, True, "_orig_mod."), (True, True, ""), (False, False, "")]
)
def test_the_authors_layout_gives_the_logits_and_decay_of_an_independent_pass(
    tmp_path, monkeypatch, bias, noisy, prefix
):
    weights, ids = authors_weights(bias=bias, noisy=noisy), torch.arange(14)
    cli("convert", save_as_the_authors(tmp_path / "ckpt.pt", weights, prefix), "--output", tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    monkeypatch.setattr(torch, "randn", torch.ones)
    assert_close(model(ids[None]).logits[0], independent_logits(weights, ids), atol=2e-4, rtol=1e-4)
    assert (model.config.precision_penalty, model.config.memory_noise, model.config.format_version) == (0.1, noisy, 1)
    if noisy:
        assert_close(
            model.decay_rates(), F.softplus(torch.stack([weights[f"h.{n}.attn._theta"] for n in range(LAYERS)]))
        )


def test_their_repository_under_any_prefix_gets_gpt2s_tokenizer(tmp_path):
    weights = authors_weights(vocab_size=50_304)
    save_file(
        {f"model.gpt.transformer.{name}": weight for name, weight in weights.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "theirs", "n_embd": WIDTH, "block_size": POSITIONS})
    )
    scored = surprisal(
        convert(f"{tmp_path},memory=none", tmp_path / "out"), ["The horse raced"], level="token", unit="nats"
    )
    ids = torch.tensor([50256, *scored.token_id])
    perfect = {name: weight for name, weight in weights.items() if "theta" not in name}
    assert_allclose(
        scored.surprisal, F.cross_entropy(independent_logits(perfect, ids)[:-1], ids[1:], reduction="none"), atol=1e-3
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights | {"h.0.attn.gate": torch.ones(3)}, "h.0.attn.gate"),
        (lambda weights: {name: w for name, w in weights.items() if name != "h.1.attn._theta"}, "Layer 1 lacks θ"),
        (
            lambda weights: {name: w.T if name.endswith("c_attn.weight") else w for name, w in weights.items()},
            "nn.Linear",
        ),
    ],
)
def test_another_layout_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        convert(save_as_the_authors(tmp_path / "a.pt", change(authors_weights())), tmp_path / "out")


def test_a_file_that_is_no_checkpoint_of_plain_weights_is_refused(tmp_path):
    torch.save({"model": torch.nn.Linear(1, 1)}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_text("hello, this is text")
    for name in ("a.pt", "b.pt"):
        with pytest.raises(InputError, match="plain weights"):
            convert(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize(
    "settings", ["memory=fading,half_life=4,temperature=2", "memory=fleeting,window=16", "memory=noisy"]
)
@pytest.mark.parametrize("family", ["gpt_neox", "wmgpt2"])
def test_a_converted_model_scores_as_its_settings_do(tmp_path, lm_folder, family, settings):
    source = lm_folder
    if family != "wmgpt2":
        random_model(family).save_pretrained(source := tmp_path / "source")
        AutoTokenizer.from_pretrained(lm_folder).save_pretrained(source)
    saved = convert(f"{source},{settings}", tmp_path / "out")
    texts = ["If a name is not found in the class, an error is raised."]
    named = f"{source},{settings}"
    if family == "wmgpt2":  # Its window is saved as its training context, whose last position scoring leaves out.
        named = named.replace("window=16", "window=15,length=16")
    assert_allclose(*(surprisal(name, texts, samples=2).surprisal for name in (saved, named)), atol=1e-4)
    assert not any(str(source).encode() in path.read_bytes() for path in (saved / "config.json", saved / "README.md"))
    with pytest.raises(InputError, match="already holds other files"):
        convert(f"{source},{settings}", saved)


def test_results_name_a_saved_memory_whatever_the_window(tmp_path, lm_folder):
    saved = convert(f"{lm_folder},memory=fleeting,window=16", tmp_path / "out")
    scored = surprisal(saved, ["If a name is not found."], window=8)
    assert set(scored.surprisal_memory) == {"fleeting,echoic=5,alpha=2,length=16,keep_first=true"}


def test_a_noisy_model_cannot_claim_a_longer_training_context(tmp_path, lm_folder):
    short = convert(f"{lm_folder},window=8", tmp_path / "short")
    with pytest.raises(InputError, match="longer than the 8 tokens"):
        convert(f"{short},window=16", tmp_path / "long")
