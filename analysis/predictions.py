"""A classifier's predictions for a table, and the words and budgets behind them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification

from ..classification.examples import Encoded, Example, encode, text_columns, text_rows
from ..classification.running import (
    classify,
    forward_batches,
    has_budgets,
    is_multi_label,
)
from ..common.allocator import each_reusing_memory, reusing_memory
from ..common.inference import for_inference
from ..common.loading import Model, Name, Tokenizer, model_and_tokenizer, plain_backend, position_limit
from ..common.messages import log, progress
from ..common.options import takes_keywords
from ..errors import InputError, option
from ..modeling_tca_encoder import first_position
from ..tabular.column_names import CLASSIFIED_TEXT
from ..tabular.texts import Texts, text_table
from ..tabular.writer import with_columns
from .deletion import importances, words_of
from .options import ClassifiedTextOptions, PredictOptions

SIGNALS = ("budget", "entropy", "uncertainty", "idf")


@takes_keywords(PredictOptions)
@reusing_memory()
def predict(
    model: Name | Model, texts: Texts, tokenizer: Name | Tokenizer | None = None, *, options: PredictOptions
) -> pd.DataFrame:
    """Each row of a file, a DataFrame or a list of strings, with its `label` and `score`."""
    return pd.concat(predict_chunks(model, texts, tokenizer, options=options), ignore_index=True)


@takes_keywords(PredictOptions)
def predict_chunks(
    model: Name | Model, texts: Texts, tokenizer: Name | Tokenizer | None = None, *, options: PredictOptions
) -> Iterator[pd.DataFrame]:
    """`predict`, a chunk of rows at a time."""
    options.check_formats([texts])
    return each_reusing_memory(Predictor(model, texts, tokenizer, options).chunks(options.all_scores))


@takes_keywords(PredictOptions)
@reusing_memory()
def explain(
    model: Name | Model,
    texts: Texts,
    tokenizer: Name | Tokenizer | None = None,
    rows: int = 20,
    *,
    options: PredictOptions,
) -> pd.DataFrame:
    """For each token of the first rows, its word and that word's importance, then its budget and the gate's signals.

    Importance is how far the label's log-odds fall without the word. Budgets and signals are means over the layers.
    """
    options.check_formats([texts])
    return Predictor(model, texts, tokenizer, options).explain(rows)


class Predictor:
    """A classifier together with the table that it is to read."""

    def __init__(
        self, model: Name | Model, texts: Texts, tokenizer: Name | Tokenizer | None, options: ClassifiedTextOptions
    ) -> None:
        needs = CLASSIFIED_TEXT.candidates(options.text_column)
        self.table = text_table(texts, needs, options, keep_blank_lines=True)  # so that the output lines up
        self.columns = text_columns(self.table, options.text_column, options.pair_column)

        loaded, self.tokenizer = model_and_tokenizer(AutoModelForSequenceClassification, model, tokenizer, options)
        config = loaded.config
        if config.num_labels == 1:
            raise InputError("This model has one output, so it is a regression and has no labels to predict.")
        self.model = for_inference(loaded)
        self.labels = np.array([config.id2label[index] for index in range(config.num_labels)], object)
        self.max_length = min(
            self.tokenizer.model_max_length, position_limit(config) - first_position(loaded.base_model)
        )

        was_trained_on_pairs = getattr(config, "text_pairs", None)  # None if unknown
        if was_trained_on_pairs and len(self.columns) == 1:
            remedy = f"Name the second column with {option('pair_column')}."
            raise InputError(f"This model was trained on pairs of texts. {remedy}")
        if was_trained_on_pairs is False and options.pair_column is None:
            self.columns = self.columns[:1]
        roles = f"texts: {' and '.join(map(str, self.columns))}"
        log.info(
            "Reading %s (%s), for the labels %s on %s.", self.table.name, roles, [*self.labels[:20]], loaded.device
        )

    def encode(self, frame: pd.DataFrame) -> Encoded:
        encoded = encode(self.tokenizer, frame[self.columns], self.max_length)
        # Given token types, GPT-2 would add a word's embedding for each.
        if not has_budgets(self.model) and "token_type_ids" not in self.tokenizer.model_input_names:
            for example in encoded.examples:
                del example["token_type_ids"]
        return encoded

    def decide(self, scores: np.ndarray) -> dict[str, Any]:
        """The label and its probability. For multi-label, all labels above 0.5 and the least sure decision's."""
        if is_multi_label(self.model.config):
            labels = ["; ".join(self.labels[row > 0.5]) for row in scores]
            return {"label": labels, "score": np.maximum(scores, 1 - scores).min(1)}
        return {"label": self.labels[scores.argmax(1)], "score": scores.max(1)}

    def chunks(self, all_scores: bool) -> Iterator[pd.DataFrame]:
        truncated = 0
        with progress(self.table.count_rows, "row") as bar:
            for frame in self.table.chunks():
                encoded = self.encode(frame)
                truncated += encoded.truncated
                scores = classify(self.model, encoded.examples)
                columns = self.decide(scores)
                if all_scores:
                    columns |= {f"score_{name}": column for name, column in zip(self.labels, scores.T, strict=True)}
                bar.update(len(frame))
                yield with_columns(self.table.typed(frame), columns)
        self.warn_of_truncation(truncated)

    def warn_of_truncation(self, truncated: int) -> None:
        if truncated:
            log.warning("Texts truncated to %d tokens: %s.", self.max_length, f"{truncated:,}")

    def explain(self, rows: int, with_words: bool = True) -> pd.DataFrame:
        frame = self.table.frame(islice(self.table.rows(), rows))
        examples, truncated = self.encode(frame)
        if not examples:
            raise InputError(f"{self.table.name} holds no text to explain.")
        self.warn_of_truncation(truncated)
        decisions = self.decide(classify(self.model, examples))
        parts = []
        with progress(len(examples), "row") as bar:
            for index, texts in enumerate(text_rows(frame[self.columns], self.max_length)):
                example = examples[index]
                columns = {"row": index + 1, **{name: column[index] for name, column in decisions.items()}}
                columns["token"] = [text.strip() for text in self.tokenizer.batch_decode(example["input_ids"][:, None])]
                columns |= self._signals(example) if has_budgets(self.model) else {}
                columns |= self._words(example, texts) if with_words else {}
                parts.append(pd.DataFrame(columns))
                bar.update()
        return pd.concat(parts, ignore_index=True)

    def _signals(self, example: Example) -> dict[str, np.ndarray]:
        (batch,) = forward_batches(self.model, [example], detailed=True)
        by_layer = torch.cat([torch.stack(batch.output.budgets)[..., None], torch.stack(batch.output.signals)], -1)
        means = by_layer.float().mean(0)[0, : len(example["input_ids"])]
        return dict(zip(SIGNALS, means.T.cpu().numpy(), strict=True))

    def _words(self, example: Example, texts: tuple[str, ...]) -> dict[str, Any]:
        """Each token's word, with its place in the row and its importance. A special token has none."""
        backend = plain_backend(self.tokenizer)
        backend.enable_truncation(self.max_length)
        words = words_of(backend.encode(texts[0], texts[1] if len(texts) == 2 else None), texts)
        backend.no_truncation()
        by_word = pd.DataFrame(
            {
                "position": pd.array(range(1, len(words) + 1), "Int64"),
                "word": pd.array([word.text for word in words], object),
                "importance": importances(self.model, example, words),
            }
        )
        word_of_token = np.full(len(example["input_ids"]), -1)
        for number, word in enumerate(words):
            word_of_token[word.places] = number
        return dict(by_word.reindex(word_of_token).reset_index(drop=True))
