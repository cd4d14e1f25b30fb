"""Surprisal against minicons and a plain loop, and reading-time fits against statsmodels fold by fold."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import DATA, DEVICE, Case, Job
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogformers import Variant, analysis

GPT2 = "openai-community/gpt2"


def _corpus(name: str) -> pd.DataFrame:
    return pd.read_csv(DATA / "reading" / f"{name}.tsv", sep="\t", keep_default_na=False, na_values=[""])


def _texts(name: str) -> list[str]:
    if name == "Provo":
        return _corpus("provo").groupby("text_id").word.agg(" ".join).tolist()
    rows = pd.read_json(DATA / "classification" / "snli" / "test.jsonl.gz", lines=True)
    return rows.text_pair.drop_duplicates().head(2000).tolist()


def _ours(name: str) -> Job:
    model = AutoModelForCausalLM.from_pretrained(GPT2).to(DEVICE)
    return partial(analysis.surprisal, model, _texts(name), AutoTokenizer.from_pretrained(GPT2))


def _minicons(name: str, batch: int) -> Job:
    """Token scores with the boundary correction. Summing them into words is not counted."""
    from minicons.scorer import IncrementalLMScorer

    scorer, texts = IncrementalLMScorer(GPT2, str(DEVICE)), _texts(name)
    score = partial(scorer.token_score, surprisal=True, bos_token=True, bow_correction=True)
    return lambda: [score(texts[start : start + batch]) for start in range(0, len(texts), batch)]


def surprisal() -> Iterator[Case]:
    for name, batches, rounds in (("Provo", (2, 4, 8), 2), ("2,000 sentences", (16, 64), 1)):
        peers: Any = {f"minicons, batch {batch}": partial(_minicons, name, batch) for batch in batches}
        words = sum(len(text.split()) for text in _texts(name))
        yield Case(f"`surprisal`, GPT-2, {name}", words, "words", partial(_ours, name), peers, rounds - 1, rounds)


def _pairs() -> pd.DataFrame:
    """All 100 pairs of every sixth of BLiMP's paradigms, from the fourth."""
    pairs = pd.read_json(DATA / "experiments" / "blimp" / "first_100.jsonl.gz", lines=True)
    return pairs[pairs.UID.isin(pairs.UID.unique()[3::6])]


def _our_suites() -> Job:
    return partial(analysis.suites, AutoModelForCausalLM.from_pretrained(GPT2).to(DEVICE), _pairs())


def _minicons_suites(batch: int) -> Job:
    from minicons.scorer import IncrementalLMScorer

    scorer = IncrementalLMScorer(GPT2, str(DEVICE))
    texts = _pairs()[["sentence_good", "sentence_bad"]].to_numpy().ravel().tolist()
    score = partial(scorer.sequence_score, reduction=torch.sum, bos_token=True, bow_correction=True)
    return lambda: [score(texts[start : start + batch]) for start in range(0, len(texts), batch)]


def suites() -> Iterator[Case]:
    peers: Any = {f"minicons, batch {batch}": partial(_minicons_suites, batch) for batch in (16, 32, 64)}
    yield Case("`suites`, GPT-2, BLiMP", len(_pairs()), "pairs", _our_suites, peers, 0, 1)


def _limited(name: str, memory: str | None, texts: list[str]) -> Job:
    """From the loaded model, so that wrapping and calibrating are timed too."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    variant = Variant.with_settings(model, {} if memory is None else {"memory": memory})
    return partial(analysis.surprisal, variant, texts, AutoTokenizer.from_pretrained(name))


def memories() -> Iterator[Case]:
    stories = _corpus("natural_stories").groupby("text_id").word.agg(" ".join).tolist()[:2]
    for name, title, texts, kinds in (
        (GPT2, "GPT-2, two Natural Stories", stories, ("fading", "alibi", "fleeting")),
        (GPT2, "GPT-2, Provo", _texts("Provo"), ("fading",)),
        ("HuggingFaceTB/SmolLM2-135M", "SmolLM2, one Natural Story", stories[:1], ("fading",)),
    ):
        words = sum(len(text.split()) for text in texts)
        peers: Any = {"no limit": partial(_limited, name, None, texts)}
        for kind in kinds:
            yield Case(
                f"`surprisal`, {kind}, {title}", words, "words", partial(_limited, name, kind, texts), peers, 1, 2
            )


def _reading(ours: bool, participants: int) -> Job:
    words, random = _corpus("natural_stories"), np.random.default_rng(0)
    words = words.assign(
        position=words.groupby("text_id").cumcount(), length=words.word.str.len(), item=range(len(words))
    )
    predictors = ["length", "unigram_surprisal", "gpt2_nats"]

    def with_participants(table: pd.DataFrame) -> pd.DataFrame:
        rows = pd.concat([table.assign(participant=who) for who in range(participants)], ignore_index=True)
        noise = random.normal(0, 0.2, participants)[rows.participant] + random.normal(0, 0.2, len(rows))
        return rows.assign(time=rows.time * np.exp(noise * (participants > 1)))

    if ours:
        options = {"surprisal_column": "gpt2_nats", "frequency_column": "unigram_surprisal", "lags": 2}
        return partial(analysis.reading_times, [], with_participants(words), **options)

    def script() -> None:
        from statsmodels.formula.api import mixedlm, ols

        lagged = {f"{name}{lag}": words.groupby("text_id")[name].shift(lag) for name in predictors for lag in range(3)}
        rows = with_participants(words.assign(**lagged)).dropna(subset=["time", *lagged])
        for fold in range(10):
            train, test = rows[rows.item % 10 != fold], rows[rows.item % 10 == fold]
            for names in (list(lagged)[:6], list(lagged)):
                formula = f"time ~ {' + '.join(names)}"
                model = mixedlm(formula, train, groups="participant") if participants > 1 else ols(formula, train)
                model.fit().predict(test)

    return script


def reading_times() -> Iterator[Case]:
    for count in (1, 20):
        peers: Any = {"statsmodels, fold by fold": partial(_reading, False, count)}
        name = "word means" if count == 1 else f"{count} participants"
        yield Case(f"`reading_times`, {name}", 10_256 * count, "rows", partial(_reading, True, count), peers, 1, 2)
