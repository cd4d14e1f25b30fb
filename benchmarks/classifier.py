"""The classifier against a BERT of the same shape: training, prediction, the pipeline, and a study."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from harness import BF16, DATA, DEVICE, Case, Job
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, pipeline

from cogformers import TCAConfig, TCAForSequenceClassification

SHAPE = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 1024}
TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"


def _rows(name: str, split: str, count: int) -> pd.DataFrame:
    return pd.read_json(DATA / "classification" / name / f"{split}.jsonl.gz", lines=True, nrows=count)


def _model(ours: bool) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=256)
    if not ours:
        return BertForSequenceClassification(BertConfig(**SHAPE, num_labels=4)).to(DEVICE), tokenizer
    model = TCAForSequenceClassification(TCAConfig(**SHAPE, num_labels=4))
    model.fit_idf(tokenizer(["a b", "b c"]).input_ids)
    return model.to(DEVICE), tokenizer


def _train(ours: bool, name: str, count: int) -> Job:
    """An epoch through each side's trainer, with dynamic padding."""
    from cogformers.train import TCATrainer

    (model, tokenizer), rows = _model(ours), _rows(name, "train", count)
    labels = pd.factorize(rows.label)[0].tolist()
    examples = [
        {**tokenizer(text, truncation=True), "label": label} for text, label in zip(rows.text, labels, strict=True)
    ]
    options = {"num_train_epochs": 1, "per_device_train_batch_size": 32, "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(tempfile.gettempdir(), bf16=BF16, use_cpu=DEVICE.type == "cpu", **options)
    return lambda: (TCATrainer if ours else Trainer)(model, args, None, examples, None, tokenizer).train()


def classifier_training() -> Iterator[Case]:
    for name, count in (("ag_news", 6400), ("imdb", 1600)):
        ours, peer = (partial(_train, side, name, count) for side in (True, False))
        yield Case(
            f"`TCATrainer`, {count:,} of {name}", count, "rows", ours, {"BERT on the stock `Trainer`": peer}, 0, 2
        )


def _predict(kind: str, name: str, count: int, batch: int = 32) -> Job:
    from cogformers.analysis import predict

    (model, tokenizer), texts = _model(kind != "bert"), _rows(name, "test", count).text.tolist()
    if kind == "predict":
        return partial(predict, model, texts, tokenizer)
    return partial(
        pipeline("text-classification", model.eval(), tokenizer=tokenizer), texts, batch_size=batch, truncation=True
    )


def prediction() -> Iterator[Case]:
    for kind, title, name, count, batch in (
        ("predict", "`predict`", "ag_news", 2000, 32),
        ("predict", "`predict`", "imdb", 500, 32),
        ("predict", "`predict`", "sst2", 32, 32),
        ("pipeline", "text-classification pipeline", "dbpedia14", 1000, 32),
        ("pipeline", "text-classification pipeline", "dbpedia14", 300, 1),
    ):
        ours, peer = (partial(_predict, side, name, count, batch) for side in (kind, "bert"))
        peers: Any = {f"the pipeline on BERT, batch {batch}": peer}
        yield Case(f"{title}, {count:,} of {name}", count, "rows", ours, peers)


def _predict_in_shape(is_teacher: bool, name: str, count: int) -> Job:
    """The time does not depend on the weights, so neither side is trained."""
    from cogformers.analysis import predict
    from cogformers.train.classifier.recipe import SHAPE as STUDENT

    if is_teacher:
        model = TCAForSequenceClassification.from_encoder(TOKENIZER, num_labels=4)
    else:
        model = TCAForSequenceClassification(TCAConfig(**STUDENT, num_labels=4))
    model.fit_idf([[1, 2], [2, 3]])
    texts = _rows(name, "test", count).text.tolist()
    return partial(predict, model.to(DEVICE), texts, AutoTokenizer.from_pretrained(TOKENIZER))


def distilled() -> Iterator[Case]:
    for name, count in (("ag_news", 500), ("dbpedia14", 500)):
        student, teacher = (partial(_predict_in_shape, side, name, count) for side in (False, True))
        yield Case(f"`predict` with a student, {count:,} of {name}", count, "rows", student, {"its teacher": teacher})


def _study(together: bool) -> Job:
    def job() -> None:
        command = partial(subprocess.run, check=True, capture_output=True)
        program = Path(sys.executable).with_name("cogformers")
        with tempfile.TemporaryDirectory() as folder:
            _rows("sst2", "train", 1000).to_csv(Path(folder, "a.csv"))
            study = {"task": "classifier", "datasets": {"a": {"data": "a.csv"}}, "settings": {"epochs": 2}}
            Path(folder, "a.yaml").write_text(
                yaml.safe_dump(study | {"conditions": ["tca", "tca-rms"], "seeds": [*range(10)]})
            )
            if together:
                command([program, "study", "a.yaml", "--output", "out"], cwd=folder)
            for run in range(0 if together else 20):
                options = f"--epochs 2 --output {run} --seed {run // 2} --condition {('tca', 'tca-rms')[run % 2]}"
                command([program, "train", "classifier", "--data", "a.csv", *options.split()], cwd=folder)

    return job


def study() -> Iterator[Case]:
    peers: Any = {"20 `train classifier` commands": partial(_study, False)}
    yield Case("`study`, 20 small runs", 20, "runs", partial(_study, True), peers, warm_up=0, rounds=1)
