import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import MINILM, tiny_classifier
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    BertForSequenceClassification,
    BertModel,
)

from cogformers import TCAConfig, TCAForSequenceClassification
from cogformers.fast_ops import Dropout
from cogformers.train.classifier.conditions import CONDITIONS

IDS = torch.randint(1, 50, (3, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) < torch.tensor([[9], [5], [2]])).long()
LABELS = torch.tensor([0, 2, 1])
VARIANTS = CONDITIONS | {"wave": {"branch_form": "wave"}}


def literal_logits(model, ids):
    """The equations for one unpadded text, sharing no code with the model."""
    config, w, n = model.config, dict(model.bert.named_parameters()), len(ids)

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(x, (16,), w[f"{name}.LayerNorm.weight"], w[f"{name}.LayerNorm.bias"], 1e-12)

    def normalised(branch, role):
        if config.branch_norm == "none" or role not in config.branch_norm_scope:
            return branch
        branch = branch - branch.mean(1, keepdim=True) * (config.branch_norm == "layer")
        return branch / (branch.square().mean(1, keepdim=True) + 1e-6).sqrt()

    x = w["embeddings.word_embeddings.weight"][ids] + w["embeddings.position_embeddings.weight"][:n]
    x = norm("embeddings", x + w["embeddings.token_type_embeddings.weight"][0])
    for index in range(2):
        layer, token, context = f"encoder.layer.{index}", x, x
        if config.attention_type == "tca":
            g = x.square().sum(0).sqrt()
            context = (g**2 - x**2).sqrt()
            if config.branch_form == "gated":
                phi = x.tanh() * torch.atan2(context, x)
                token, context = g * phi.cos(), g * phi.sin()
        roles = (("query", token), ("key", context), ("value", token))
        q, k, v = (linear(f"{layer}.attention.self.{r}", normalised(b, r[0])).view(n, 2, 8) for r, b in roles)
        a = (torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(8)).softmax(-1)
        z = torch.einsum("hij,jhd->ihd", a, v).reshape(n, 16)
        if config.gate == "clt":
            entropy = -(a * a.log()).sum(-1).mean(0) / math.log(n)
            p = linear("classifier", x).softmax(-1).sort(descending=True).values
            signals = entropy, 1 - (p[:, 0] - p[:, 1]), model.bert.gate.idf[ids]
            load = sum(weight * signal for weight, signal in zip(config.load_weights, signals, strict=True))
            z = z * (0.3 + 0.7 * (load.detach() if config.detach_load else load))[:, None]
        elif config.gate == "fixed":
            z = z * model.bert.gate.fixed_budgets[index]
        x = norm(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", z))
        hidden = F.gelu(linear(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden))
    return linear("classifier", x.mean(0))


@pytest.mark.parametrize("name", VARIANTS)
def test_each_condition_matches_the_equations(name):
    model = tiny_classifier(**VARIANTS[name]).double()
    expected = torch.stack([literal_logits(model, ids[mask.bool()]) for ids, mask in zip(IDS, MASK, strict=True)])
    output, weights = model(IDS, MASK, labels=LABELS), list(model.parameters())
    assert_close(output.logits, expected, rtol=1e-9, atol=1e-9)
    literal_gradients = torch.autograd.grad(F.cross_entropy(expected, LABELS), weights)
    assert_close(torch.autograd.grad(output.loss, weights), literal_gradients, rtol=1e-6, atol=1e-8)


def test_conditions_share_their_parameters_and_initial_weights():
    states = []
    for fields in VARIANTS.values():
        torch.manual_seed(3)
        states.append(dict(tiny_classifier(**fields).named_parameters()))
        assert_close(states[-1], states[0], rtol=0, atol=0)


@given(name=st.sampled_from(list(VARIANTS)), length=st.integers(1, 9), left=st.integers(0, 7), right=st.integers(0, 8))
def test_logits_do_not_depend_on_padding_or_batch_mates(name, length, left, right):
    model, ids = tiny_classifier(**VARIANTS[name], initializer_range=0.05), IDS[:1, :length]
    batch = torch.randint(50, (3, left + length + right))
    batch[0, left : left + length] = ids
    mask = torch.ones_like(batch)
    mask[0] = F.pad(torch.ones(length), (left, right))
    assert_close(model(batch, mask).logits[0], model(ids).logits[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["sa", "tca", "tca-rms-clt", "tca-layernorm", "wave"])
@pytest.mark.parametrize("bf16", [False, True])
def test_empty_one_token_and_full_texts_are_finite(name, bf16):
    model = tiny_classifier(**VARIANTS[name], attention_probs_dropout_prob=0.1).train()
    mask = torch.arange(24) < torch.tensor([[0], [1], [24]])
    with torch.autocast("cpu", enabled=bf16):
        output = model(torch.randint(50, (3, 24)), mask, labels=LABELS, output_budgets=True)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(output.loss, list(model.parameters())))
    assert all(budget.min() >= 0.3 and budget.max() <= 1 for budget in output.budgets)
    assert model(IDS[:, :0]).logits.isfinite().all()


@pytest.mark.parametrize("signal", range(3))
def test_each_signal_alone_moves_the_budget(signal):
    model = tiny_classifier(load_weights=[int(index == signal) for index in range(3)])
    output = model(IDS, output_budgets=True, output_diagnostics=True)
    for budgets, signals in zip(output.budgets, output.signals, strict=True):
        assert budgets.std(1).min() > 1e-3
        assert_close(budgets, 0.3 + 0.7 * signals[..., signal])


def test_idf_is_the_formula_scaled_over_the_vocabulary():
    model = tiny_classifier(vocab_size=6, fitted=False)
    model.fit_idf([[1, 2, 2, 3], [1, 2], [1]], special_token_ids=[5])
    scaled = [(math.log(3 / (1 + df)) - math.log(3 / 4)) / math.log(4) for df in (3, 2, 1, 0)]
    assert_close(model.bert.gate.idf, torch.tensor([0, *scaled, 0]))


@pytest.mark.parametrize(("gate", "remedy"), [("clt", "fit_idf"), ("fixed", "calibrate")])
def test_an_unfitted_gate_is_an_error_also_after_loading(tmp_path, gate, remedy):
    tiny_classifier(fitted=False, gate=gate).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=remedy):
        AutoModel.from_pretrained(tmp_path)(IDS)


@pytest.mark.parametrize("gate", ["clt", "fixed"])
def test_the_saved_encoder_gives_the_classifiers_hidden_states(tmp_path, gate):
    model = tiny_classifier(gate=gate)
    model.resize_token_embeddings(55, mean_resizing=False)
    model.save_pretrained(tmp_path)
    expected = model(IDS + 5, MASK, output_hidden_states=True, output_attentions=True)
    assert_close(AutoModel.from_pretrained(tmp_path)(IDS + 5, MASK).last_hidden_state, expected.hidden_states[-1])
    assert_close(expected.attentions[1].sum(-1), torch.ones(3, 2, 9))
    half = AutoModelForSequenceClassification.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_close(half(IDS + 5, MASK).logits.float(), expected.logits, atol=0.1, rtol=0)
    wider = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=7, ignore_mismatched_sizes=True)
    assert wider(IDS).logits.shape == (3, 7) and wider(IDS).logits.abs().max() < 10
    assert_close(wider.bert.gate.idf, model.bert.gate.idf)


def test_multi_label_loss():
    model, labels = tiny_classifier(), torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0]])
    output = model(IDS, MASK, labels=labels)
    assert_close(output.loss, F.binary_cross_entropy_with_logits(output.logits, labels.float()))
    assert model.config.problem_type == "multi_label_classification"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_and_compilation_keep_the_gradients():
    model = tiny_classifier().train()

    def gradients(forward):
        model.zero_grad()
        forward(IDS, MASK, labels=LABELS).loss.backward()
        return [weight.grad.clone() for weight in model.parameters()]

    expected = gradients(model)
    assert_close(gradients(torch.compile(model, backend="aot_eager", fullgraph=True)), expected)
    model.gradient_checkpointing_enable()
    assert_close(gradients(model), expected)


def test_a_compiled_model_refuses_an_unfitted_gate():
    with pytest.raises(Exception, match="IDF table was never fitted"):
        torch.compile(tiny_classifier(fitted=False), backend="eager")(IDS, MASK)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(share):
    result = Dropout(share)(torch.ones(999, 403))
    assert (result == 0).float().mean().item() == pytest.approx(share, abs=0.003)
    assert result.mean().item() == pytest.approx(1, abs=0.015)


@pytest.mark.parametrize("fields", [{"gate": "CLT"}, {"load_weights": [1, 1, 1]}, {"min_budget": 2}, {"gates": "none"}])
def test_invalid_configs_are_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        TCAConfig(**fields)


@torch.no_grad()
def test_from_encoder():
    batch = AutoTokenizer.from_pretrained(MINILM)(
        ["A short one.", "A longer text, with a pair"], ["Yes", "No"], padding=True, return_tensors="pt"
    )
    bert, real = BertModel.from_pretrained(MINILM), batch.attention_mask.bool()
    whole = TCAForSequenceClassification.from_encoder(MINILM, False, **CONDITIONS["sa"], num_labels=5)
    assert_close(whole.bert(**batch).last_hidden_state[real], bert(**batch).last_hidden_state[real], atol=1e-4, rtol=0)
    assert whole(**batch).logits.shape == (2, 5)

    default = TCAForSequenceClassification.from_encoder(MINILM, embeddings_only=True).bert
    assert len(default.encoder.layer) == 2
    assert_close(default.embeddings.word_embeddings.weight, bert.embeddings.word_embeddings.weight)
    assert not torch.allclose(default.encoder.layer[0].output.dense.weight, bert.encoder.layer[0].output.dense.weight)
    assert len(TCAForSequenceClassification.from_encoder(MINILM, embeddings_only=False).bert.encoder.layer) == 6


@pytest.mark.parametrize(("labels", "embeddings_only"), [(3, True), (3, False), (2, False)])
def test_from_a_fine_tuned_encoder_the_head_is_new(tmp_path, labels, embeddings_only):
    shape = {"vocab_size": 50, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "num_labels": 3}
    source = BertForSequenceClassification(BertConfig(**shape))
    source.classifier.bias.data += 1
    source.save_pretrained(tmp_path)
    model = TCAForSequenceClassification.from_encoder(tmp_path, embeddings_only, num_labels=labels)
    assert model.bert.classifier.bias.tolist() == [0] * labels
    assert_close(model.get_input_embeddings().weight, source.get_input_embeddings().weight)
