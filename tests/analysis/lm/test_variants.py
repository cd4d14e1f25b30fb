"""Settings beside a model's name."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import GPT2, cli, prose, random_model, read_tsv
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogformers import LimitedMemoryForCausalLM, Variant
from cogformers.analysis import inspect_models, reading_times, surprisal
from cogformers.analysis.reading.figure import swept_setting
from cogformers.common import loading
from cogformers.errors import InputError

TEXT = "If a name is not found in the class, an error is raised."


@pytest.fixture(scope="module")
def llama(tmp_path_factory, lm_folder):
    folder = tmp_path_factory.mktemp("models") / "llama,v=1"  # A path that exists wins over settings.
    random_model("llama").save_pretrained(folder)
    AutoTokenizer.from_pretrained(lm_folder).save_pretrained(folder)
    return folder


@pytest.fixture
def reading(tmp_path):
    rows = pd.DataFrame({"text_id": np.arange(120) // 40, "word": prose().split()[:120]})
    rows.assign(time=np.random.default_rng(0).normal(300, 30, 120)).to_csv(
        path := tmp_path / "reading.csv", index=False
    )
    return path


def nats(model, **options):
    return surprisal(model, [TEXT], level="token", unit="nats", **options).surprisal.to_numpy()


@torch.no_grad()
def own_nats(model, folder, temperature=1):
    ids = torch.tensor([0, *AutoTokenizer.from_pretrained(folder).encode(TEXT)])
    return torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1] / temperature, ids[1:], reduction="none")


def test_settings_give_the_model_that_they_describe(llama):
    stock = AutoModelForCausalLM.from_pretrained(llama)
    alibi = LimitedMemoryForCausalLM.from_model(stock, memory="alibi", alibi_slope=4, keep_first=False)
    assert_allclose(nats(llama), own_nats(stock, llama), atol=1e-4)
    assert_allclose(nats(f"{llama},memory=none,temperature=2"), own_nats(stock, llama, 2), atol=1e-4)
    assert_allclose(nats(f"{llama},memory=alibi,slope=4,keep_first=false"), own_nats(alibi, llama), atol=1e-4)
    assert_allclose(nats(Variant(stock, memory="alibi", slope=4, keep_first=False)), own_nats(alibi, llama), atol=1e-4)
    assert_allclose(nats(f"{llama},window=4"), nats(llama, window=4))
    assert_allclose(nats(f"{llama},context_words=1"), nats(llama, context_words=1))


def test_a_wmgpt2_keeps_what_the_settings_leave_unsaid(lm_folder):
    model = AutoModelForCausalLM.from_pretrained(lm_folder)
    learned = model.decay_rates().clone()
    assert_allclose(nats(Variant(model, memory="noisy"), samples=3), nats(model, samples=3))
    faster = nats(Variant(model, decay=0.9), samples=3)
    assert model.decay_rates().equal(learned)
    model.transformer.memory.set(torch.tensor(0.9))
    assert_allclose(faster, nats(model, samples=3), atol=1e-4)
    perfect = AutoModelForCausalLM.from_pretrained(lm_folder, memory_noise=False)
    assert_allclose(nats(f"{lm_folder},memory=none"), own_nats(perfect, lm_folder), atol=1e-4)
    assert_allclose(nats(f"{lm_folder},memory=fading,half_life=1e9"), own_nats(perfect, lm_folder), atol=1e-4)


def test_a_sweep_loads_its_model_once_and_each_variant_scores_as_it_does_alone(llama, lm_folder, tmp_path, monkeypatch):
    names = [f"{llama},memory=fading,half_life=3", str(lm_folder), f"{llama},memory=noisy,label=N", str(llama)]
    loads, load = [], loading.load_model
    monkeypatch.setattr(
        loading, "load_model", lambda kind, name, *rest, **more: loads.append(name) or load(kind, name, *rest, **more)
    )
    (tmp_path / "a.txt").write_text(TEXT)
    cli("surprisal", *names[:2], "--samples", 3, *names[2:], tmp_path / "a.txt", "--output", tmp_path / "out.tsv")
    assert loads == [str(llama), str(lm_folder)]
    results = dict(list(read_tsv(tmp_path / "out.tsv").groupby("surprisal_model")))
    for name, label in zip(names, [*names[:2], "N", names[3]], strict=True):
        assert_allclose(results[label].surprisal, surprisal(name, [TEXT], samples=3, window=32).surprisal, atol=1e-4)
    fading = results[names[0]].iloc[0]
    assert (fading.surprisal_memory, fading.surprisal_samples) == ("fading,half_life=3,noise=false,keep_first=true", 1)
    assert results["N"].surprisal_source.iloc[0] == str(llama) and results["N"].surprisal_se.max() > 0


def test_a_limit_leaves_a_familys_own_start_token(llama):
    tokenizer = AutoTokenizer.from_pretrained(llama, bos_token="Z")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="Z $A", special_tokens=[("Z", tokenizer.bos_token_id)]
    )
    unlimited = nats(f"{llama},memory=alibi,slope=0", tokenizer=tokenizer)
    assert_allclose(unlimited, nats(llama, tokenizer=tokenizer), atol=1e-4)
    assert abs(unlimited - nats(llama)).max() > 0.01


def test_a_learned_decay_is_not_reused_under_another_curve(lm_folder):
    with pytest.raises(InputError, match="Give decay too"):
        nats(f"{lm_folder},curve=power")


def test_fading_does_not_ruin_gpt2_late_in_its_window():
    sentence = "The old man put the letter back into his pocket and walked slowly down to the river."
    words = surprisal(f"{GPT2},memory=fading,half_life=8", [f"{' '.join(prose().split()[:540])} {sentence}"])
    late = words.surprisal.tail(len(sentence.split()) - 1).mean()
    assert late < 6  # bits


def test_calibration_does_not_see_the_scored_text(llama):
    name = f"{llama},memory=fading,half_life=2"
    short, long = (surprisal(name, [text]).surprisal_uncorrected for text in (TEXT, f"{TEXT} And so on."))
    assert_allclose(short, long[: len(short)], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("memroy=alibi", "Did you mean 'memory'"),
        ("memory=alibi,half_life=3", "half_life does not apply to memory=alibi"),
        ("half_life=3", "belongs to memory=fading"),
        ("memory=fadding", "one of none, noisy, fading"),
        ("memory=fading,half_life=0", "half_life cannot be"),
        ("memory=fading,half_life=nan", "half_life cannot be"),
        ("memory=fading,half_life={3,8}", "braces"),
        ("window=8,window=9", "given twice"),
        ("window=9999", "longer than the model's context"),
        ("revision=step1000", "no revisions"),
    ],
)
def test_a_wrong_setting_is_named(llama, settings, message):
    with pytest.raises(InputError, match=message):
        nats(f"{llama},{settings}")


def test_a_model_without_attention_takes_a_temperature_and_no_memory(llama):
    mamba, tokenizer = random_model("mamba"), AutoTokenizer.from_pretrained(llama)
    assert_allclose(nats(Variant(mamba, temperature=3), tokenizer=tokenizer), own_nats(mamba, llama, 3), atol=1e-4)
    with pytest.raises(InputError, match="mamba cannot be given a memory"):
        nats(Variant(mamba, memory="alibi"), tokenizer=tokenizer)


@given(
    st.builds(
        Variant,
        st.just("owner/name"),
        memory=st.just("fading"),
        half_life=st.none() | st.floats(1e-9, 1e9),
        keep_first=st.none() | st.booleans(),
        context_words=st.none() | st.integers(0, 99),
    )
)
def test_a_variants_name_reads_back_as_itself(variant):
    assert Variant.of(variant.name).settings() == variant.settings() | {"label": variant.name}


def test_reading_times_plots_a_sweep(llama, reading, tmp_path):
    sweep = [f"{llama},memory=fading,half_life={value}" for value in (30, 3)]
    fit = reading_times([sweep[0], f"{llama},window=16,label=short", sweep[1]], reading)
    assert fit.results.model.tolist() == [sweep[0], "short", sweep[1]]
    assert (fit.results.window.tolist(), fit.results.half_life[2]) == ([64, 16, 64], 3)
    assert fit.results.delta_ll[2] == pytest.approx(reading_times(sweep[1], reading).results.delta_ll[0])
    assert swept_setting(fit.variants) == "half_life"
    cli(
        "reading-times",
        llama,
        *sweep,
        "--data",
        reading,
        "--figure",
        tmp_path / "fit.svg",
        "--output",
        tmp_path / "o.tsv",
    )
    assert "half-life in tokens" in (tmp_path / "fit.svg").read_text(encoding="utf-8")
    reading_times(llama, reading).save_figure(tmp_path / "fit.pdf")
    assert (tmp_path / "fit.pdf").read_bytes().startswith(b"%PDF")


def test_inspect_shows_that_alibi_attends_nearer(llama, tmp_path):
    names = [
        f"{llama},label=plain",
        f"{llama},memory=alibi,slope=50,keep_first=false,label=alibi",
        f"{llama},memory=noisy",
    ]
    inspect_models(names, tmp_path, samples=2)
    distance = read_tsv(tmp_path / "locality.tsv").groupby("model").mean_distance.mean()
    assert distance["alibi"] < distance["plain"] / 2
    assert_allclose(read_tsv(tmp_path / "decay.tsv").decay, 0.1, rtol=1e-5)
