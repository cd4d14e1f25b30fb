"""The demo: both models, trained offline on text that comes with Python."""

import ast
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pandas as pd
import torch
from transformers import AutoModel, pipeline

from ..analysis.lm.surprisal_tables import surprisal
from ..analysis.predictions import explain
from ..analysis.report.inspection import inspect_models
from ..common.files import write_text
from ..common.hardware import default_device, own_random_numbers
from ..tabular.writer import write_table
from .classifier.training import train_classifier
from .lm.learned import summary
from .lm.training import train_lm
from .results import RunResults
from .run_folder import RunFolder

PACKAGES = ("asyncio", "email", "logging", "unittest")
SENTENCE = "If an exception is raised, the function returns a banana."
PROMPT = "If the object"
LM_OPTIONS: dict[str, Any] = {"preset": "tiny", "context": 32, "vocab_size": 1024, "batch_size": 32, "max_steps": 300}


@dataclass
class Demo:
    """What the demo's models learned."""

    lm_metrics: dict[str, float]
    lm_summary: list[str]
    decay: list[list[float]]
    continuation: str
    surprisals: pd.DataFrame
    classifier_metrics: dict[str, float]
    explanation: pd.DataFrame
    report: Path


def docstrings() -> pd.DataFrame:
    """The standard library's docstrings, labelled by their package."""
    rows = []
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            nodes = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.FunctionDef | ast.ClassDef))
            rows += [(" ".join(text.split()[:30]), package) for node in nodes if (text := ast.get_docstring(node))]
    return pd.DataFrame(rows, columns=["text", "label"]).drop_duplicates("text").sample(frac=1, random_state=0)


def run_demo(output: str | Path = "cogformers-demo") -> Demo:
    """Train a tiny WMGPT2 and a tiny classifier in `output`, reload them, and write a report on both."""
    labelled = docstrings()
    folder = Path(output)
    lm = folder / "wmgpt2"
    classifier = folder / "classifier"
    manual = folder / "manual.txt"
    held_out = folder / "docstrings.tsv"
    with RunFolder(folder).claimed({"command": "demo"}):
        write_text(manual, "\n".join(" ".join(topics[name].split()) for name in sorted(topics)))
        lm_metrics = train_lm(manual, lm, **LM_OPTIONS)
        with own_random_numbers(0, default_device()), torch.no_grad():
            decay = AutoModel.from_pretrained(lm).decay_rates().tolist()
            (generated,) = pipeline("text-generation", str(lm))(PROMPT, max_new_tokens=20, top_k=10)

        write_table(labelled[:200], held_out)
        classifier_metrics = train_classifier(labelled[200:], classifier, test=held_out)
        return Demo(
            lm_metrics=lm_metrics,
            lm_summary=summary(RunResults.from_flat(lm_metrics).validation),
            decay=decay,
            continuation=generated["generated_text"],
            surprisals=surprisal(lm, [SENTENCE]),
            classifier_metrics=classifier_metrics,
            explanation=explain(classifier, ["Wait for the event loop to close."]),
            report=inspect_models([lm, classifier], folder / "report", data=held_out, samples=20),
        )
