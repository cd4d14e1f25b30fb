"""A classifier's predictions for a table, and the budgets behind them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification

from ..classification.examples import TEXT_COLUMNS, Example, encode, text_columns
from ..classification.running import classify, forward_batches, is_multi_label, position_limit, probabilities
from ..common.inference import inference_twin
from ..common.loading import model_and_tokenizer
from ..common.messages import log, progress
from ..errors import InputError
from ..tabular.reader import Texts, text_table
from ..tabular.writer import with_columns
from .options import PredictOptions
from .report.page import Report

SIGNALS = ("budget", "entropy", "uncertainty", "idf")


class Predictor:
    """A classifier together with the table that it is to read."""

    def __init__(self, model: Any, texts: Texts, tokenizer: Any, options: PredictOptions) -> None:
        needs = [options.text_column] if options.text_column else TEXT_COLUMNS
        self.table = text_table(texts, needs, options, keep_blank_lines=True)  # so that the output lines up
        self.columns = text_columns(self.table, options.text_column, options.pair_column)
        model, self.tokenizer = model_and_tokenizer(AutoModelForSequenceClassification, model, tokenizer, options)
        self.model, self.options, config = inference_twin(model), options, model.config
        self.names = np.array([config.id2label[index] for index in range(config.num_labels)], object)
        self.max_length = min(self.tokenizer.model_max_length, position_limit(config))
        pairs = getattr(config, "text_pairs", None)
        if pairs and len(self.columns) == 1:
            raise InputError("This model was trained on pairs of texts. Name the second column with --pair-column.")
        if pairs is False and options.pair_column is None:
            del self.columns[1:]
        texts_named = " and ".join(map(str, self.columns))
        log.info(
            "Reading %s (texts: %s), for the labels %s on %s.",
            self.table.name,
            texts_named,
            [*self.names[:20]],
            model.device,
        )
        if config.num_labels == 1:
            raise InputError("This model has one output, so it is a regression and has no labels to predict.")

    def encode(self, frame: pd.DataFrame) -> list[Example]:
        examples = encode(self.tokenizer, frame[self.columns], self.max_length)
        # Given token types, GPT-2 would add a word's embedding for each.
        if self.model.config.model_type != "tca" and "token_type_ids" not in self.tokenizer.model_input_names:
            for example in examples:
                del example["token_type_ids"]
        return examples

    def decide(self, scores: np.ndarray) -> dict[str, Any]:
        """The label and its probability. For multi-label, all labels above 0.5 and the least sure decision's."""
        if is_multi_label(self.model.config):
            labels = ["; ".join(self.names[row > 0.5]) for row in scores]
            return {"label": labels, "score": np.maximum(scores, 1 - scores).min(1)}
        return {"label": self.names[scores.argmax(1)], "score": scores.max(1)}

    def chunks(self) -> Iterator[pd.DataFrame]:
        cut = 0
        with progress(unit="row") as bar:
            for frame in self.table.chunks():
                examples = self.encode(frame)
                scores, _ = classify(self.model, examples)
                each = {f"score_{name}": column for name, column in zip(self.names, scores.T, strict=True)}
                decided = self.decide(scores) | (each if self.options.all_scores else {})
                cut += sum(example["cut"] for example in examples)
                bar.update(len(frame))
                yield with_columns(self.table.typed(frame), decided)
        if cut:
            log.warning("Texts cut to %d tokens: %s.", self.max_length, f"{cut:,}")

    def explain(self, rows: int) -> pd.DataFrame:
        if self.model.config.model_type != "tca":
            raise InputError("Only a cogformers classifier has budgets to explain.")
        examples, parts = self.encode(self.table.frame(islice(self.table.rows(), rows))), {}
        for indices, _, output in forward_batches(self.model, examples, detailed=True):
            values = torch.cat([torch.stack(output.budgets)[..., None], torch.stack(output.signals)], -1).mean(0).cpu()
            decided = self.decide(probabilities(output.logits.cpu(), is_multi_label(self.model.config)))
            for place, index in enumerate(indices):
                ids = examples[index]["input_ids"]
                head = {"row": index + 1, **{name: column[place] for name, column in decided.items()}}
                tokens = [text.strip() for text in self.tokenizer.batch_decode(ids[:, None])]
                signals = dict(zip(SIGNALS, values[place, : len(ids)].T.numpy(), strict=True))
                parts[index] = pd.DataFrame(head | {"token": tokens} | signals)
        if not parts:
            raise InputError(f"{self.table.name} holds no text to explain.")
        return pd.concat([parts[index] for index in sorted(parts)], ignore_index=True)


def open_predictor(model: Any, texts: Texts, tokenizer: Any, keywords: dict[str, Any]) -> Predictor:
    options = PredictOptions.parse(keywords)
    options.check_formats([texts])
    return Predictor(model, texts, tokenizer, options)


def predict(model: Any, texts: Texts, tokenizer: Any = None, **options: Any) -> pd.DataFrame:
    """Each row of a file, a DataFrame or a list of strings, with its `label` and `score`.

    The keywords are the fields of `PredictOptions`.
    """
    return pd.concat(predict_chunks(model, texts, tokenizer, **options), ignore_index=True)


def predict_chunks(model: Any, texts: Texts, tokenizer: Any = None, **options: Any) -> Iterator[pd.DataFrame]:
    """`predict`, a chunk of rows at a time."""
    return open_predictor(model, texts, tokenizer, options).chunks()


def explain(model: Any, texts: Texts, tokenizer: Any = None, rows: int = 20, **options: Any) -> pd.DataFrame:
    """For each token of the first rows, its budget and the gate's three signals, as means over the layers."""
    return open_predictor(model, texts, tokenizer, options).explain(rows)


def explanation_page(explanation: pd.DataFrame) -> str:
    report = Report("Attention budgets")
    report.note("A darker token has a larger budget. All values are means over the layers.")
    for caption, tokens in explained_rows(explanation):
        colour_by_budget(report, caption, tokens)
        report.table(
            None,
            tokens.set_index("token")[list(SIGNALS)]
            .astype(float)
            .round(2)
            .T.reset_index(names="", allow_duplicates=True),
        )
    return report.html()


def explained_rows(explanation: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    for row, tokens in explanation.groupby("row"):
        yield f"Row {row}: {tokens.label.iloc[0]} ({tokens.score.iloc[0]:.2f})", tokens


def colour_by_budget(report: Report, caption: str, tokens: pd.DataFrame) -> None:
    tips = (", ".join(f"{name} {token[name]:.2f}" for name in SIGNALS) for _, token in tokens.iterrows())
    report.coloured(caption, tokens.token, (tokens.budget - 0.3) / 0.7, tips)
