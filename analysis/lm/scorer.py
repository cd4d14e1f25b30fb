"""Running any causal language model over the windows of texts, once or once for each noise sample."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, pairwise, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from ...common.files import digest
from ...common.hardware import fast_at_bf16, own_random_numbers
from ...common.inference import batches_by_length, for_inference, may_replace_layers
from ...common.loading import Model, Tokenizer, check_vocabulary, dtype_name
from ...common.messages import log
from ...common.prefixes import batches_by_prefix, once_per_prefix
from ...errors import InputError
from ...memory import abilities
from ..options import ScoringOptions
from .alignment import Aligned, align
from .model_traits import Noise, find_noise, require_causal, start_token, window_size
from .reduction import Extras, Reducer
from .scores import Predictions, TextScores
from .windows import Sliding, Window

PROBE_SENTENCE = "The old man who had lived beside the river for years was never seen in the town again."
PROBE = PROBE_SENTENCE.split()
PROBE_SAMPLES = 16

Job = tuple[Window, TextScores]  # a window, and the scores that it belongs to


class Scorer:
    """Scores texts so that, on one machine, a text's values depend only on the model, the options and that text.

    Args:
        temperature: what the logits are divided by, in place of any that the model has itself.
        described: what `method` says of the model.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        options: ScoringOptions,
        extras: Extras | None = None,
        temperature: float | None = None,
        described: dict[str, Any] | None = None,
    ) -> None:
        require_causal(model)
        config = model.config
        self._described = described or {"model": model.name_or_path or type(model).__name__}
        own_temperature = getattr(config, "logit_temperature", 1)
        self.temperature = temperature or own_temperature
        self._further_temperature = self.temperature / own_temperature
        vocab_size = model.get_output_embeddings().weight.shape[0]
        check_vocabulary(tokenizer.vocab_size, vocab_size)  # Added tokens may lie past it, if no text has one.
        self.tokenizer = tokenizer
        self.options = options

        window = window_size(config, options)
        stride = options.stride or max(1, window // 2)
        if stride > window:
            raise InputError(f"The stride ({stride}) must fit the window ({window}).")
        start = start_token(config.get_text_config(), tokenizer, options, vocab_size)
        self.sliding = Sliding([] if start is None else [start], window, stride, options.context_words)

        if model.dtype in (torch.bfloat16, torch.float16) and options.dtype == "float32":
            model = copy.deepcopy(model).float()  # Half precision rounds GPT-2's surprisal by a tenth of a nat.
        self.model = for_inference(model)
        self.device = model.device
        self.dtype = model.dtype
        self.batch_tokens = 2048 if model.device.type == "cpu" else 8192
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

        head = model.get_output_embeddings().weight
        self._reducer = Reducer(tokenizer, head, extras or Extras(), averages_entropies=options.convention == "paper")
        self.starts_with_space = self._reducer.starts_with_space

        is_known_architecture = self._shares_prefixes = may_replace_layers(model)
        self.noise = Noise(present=abilities(config).is_sampled, differs_by_row=True)
        if not is_known_architecture and not self.noise.present:
            (probe,) = self._align([PROBE], None)
            self.noise = find_noise(self.model, torch.from_numpy(probe.ids[:window]))
        self.samples = options.samples if self.noise.present else 1
        may_round = (
            is_known_architecture
            and self.noise.present
            and options.precision == "auto"
            and model.dtype == torch.float32
        )
        if may_round and fast_at_bf16(self.device):
            self._try_bf16(for_inference(model, torch.bfloat16))

    def method(self) -> dict[str, Any]:
        """What a methods section needs to know of these scores."""
        start_tokens = self.tokenizer.convert_ids_to_tokens(self.sliding.start_ids)
        return {
            **self._described,
            "temperature": None if self.temperature == 1 else self.temperature,
            "revision": self.options.revision,
            "window": self.sliding.window,
            "stride": self.sliding.stride,
            "context_words": self.options.context_words,
            "start_token": start_tokens[0] if start_tokens else None,
            "samples": self.samples,
            "seed": self.options.seed if self.noise.present else None,
            "boundary_correction": self.options.boundary_correction,
            "convention": self.options.convention,
            "dtype": dtype_name(self.dtype),
        }

    def score(
        self,
        texts: Sequence[Sequence[str]],
        separator: str | None = None,
        bar: tqdm | None = None,
        item_sizes: Sequence[int] | None = None,
    ) -> Iterator[TextScores]:
        """Score texts, each a list of words. `bar` counts those words.

        `item_sizes` divides the texts into an experiment's items. An item's texts share their noise, so that they
        get the same values for as long as they have the same words.
        """
        aligned = self._align(texts, separator)
        unknown = self.tokenizer.unk_token_id
        unknown_words = sum(len(set(text.first_word[text.ids == unknown])) for text in aligned)
        if unknown_words:
            log.warning("Words that the tokenizer does not know, and that have no surprisal: %s.", f"{unknown_words:,}")
        plans = [self.sliding.plan(text.ids, text.first_word) for text in aligned]
        words_a_prediction = sum(map(len, texts)) / max(sum(plan.predictions for plan in plans), 1)

        if self.noise.present:  # Its batches are samples of one window, so that even its rounding is the text's own.
            ends = accumulate(item_sizes or [1] * len(texts), initial=0)
            groups = [range(start, stop) for start, stop in pairwise(ends)]
            run = self._score_sampled
        else:
            groups = [range(len(texts))]
            run = self._score_once
        ranks = self._reducer.extras.next_tokens
        for group in groups:
            scores = {i: TextScores(aligned[i], plans[i], self.samples, self.starts_with_space, ranks) for i in group}
            jobs = [[(window, scores[i]) for window in plans[i].windows] for i in group]
            for window in run(jobs):
                if bar is not None:
                    bar.update(words_a_prediction * len(window.targets))
            for text in scores.values():
                text.leave_unscored(text.aligned.ids == unknown)
                yield text

    @torch.inference_mode()
    def logits(self, ids: Tensor, keep: int) -> Tensor:
        """The logits at the last `keep` positions, or with 0 at all."""
        options = {"logits_to_keep": keep} if self._keeps_logits else {}
        logits = self.model(input_ids=ids.contiguous().to(self.device), use_cache=False, **options).logits[:, -keep:]
        return logits if self._further_temperature == 1 else logits / self._further_temperature

    @contextmanager
    def seeded(self, *key: object) -> Iterator[None]:
        """Noise that depends on the seed and the key alone, and leaves the caller's random numbers as they were."""
        with own_random_numbers(int(digest([self.options.seed, *key]), 16), self.device):
            yield

    def samples_at_once(self, length: int) -> int:
        return max(1, self.batch_tokens // length) if self.noise.differs_by_row else 1

    def _align(self, texts: Sequence[Sequence[str]], separator: str | None) -> list[Aligned]:
        aligned = align(self.tokenizer, texts, separator, leading_space=self.options.convention == "paper")
        highest = max((text.ids.max(initial=0) for text in aligned), default=0)
        if highest >= len(self.starts_with_space):
            token = self.tokenizer.convert_ids_to_tokens(int(highest))
            raise InputError(f"The text holds {token!r}, a token that the tokenizer has and the model lacks.")
        return aligned

    def _score_once(self, texts: list[list[Job]]) -> Iterator[Window]:
        """One pass over each window, in batches."""
        jobs = list(chain.from_iterable(texts))
        rows = [window.ids.tolist() for window, _ in jobs]
        if self._shares_prefixes:
            batches = batches_by_prefix(rows, self.batch_tokens, self.options.batch_size)
        else:
            batches = batches_by_length(list(map(len, rows)), self.batch_tokens, self.options.batch_size)
        for indices in batches:
            windows = [jobs[index][0] for index in indices]
            made = self._predict_batch(windows)
            ends = accumulate((len(window.targets) for window in windows), initial=0)
            for index, (start, stop) in zip(indices, pairwise(ends), strict=True):
                window, scores = jobs[index]
                scores.record(window, made.part(slice(start, stop)))
                yield window

    def _predict_batch(self, windows: list[Window]) -> Predictions:
        """The predictions of all the windows in turn. Attention is causal, so padding on the right needs no mask."""
        ids = pad_sequence([torch.from_numpy(window.ids) for window in windows], batch_first=True)
        predicts = np.zeros(ids.shape, bool)
        for row, window in zip(predicts, windows, strict=True):
            row[len(window.ids) - len(window.targets) : len(window.ids)] = True
        if self._shares_prefixes:
            token_rows = [window.ids.tolist() for window in windows]
            with once_per_prefix(self.model, token_rows, np.flatnonzero(predicts)) as rows:
                logits = self.logits(ids, keep=0)
        else:
            skipped = int(predicts.any(0).argmax())
            logits = self.logits(ids, keep=ids.shape[1] - skipped)
            rows = np.flatnonzero(predicts[:, skipped:])
        targets = np.concatenate([window.targets for window in windows])
        return self._reducer.reduce([logits.flatten(0, 1)], rows, targets, groups=1)

    def _score_sampled(self, texts: list[list[Job]]) -> Iterator[Window]:
        """A pass over each window for each noise sample. With one seed and one shape, the texts get the same noise."""
        for in_step in zip_longest(*texts):
            jobs = [job for job in in_step if job is not None]
            rows = sorted(window.ids.tolist() for window, _ in jobs)
            for window, scores in jobs:
                with self.seeded(*rows):
                    samples = self._sampled_logits(window, max(map(len, rows)))
                    in_turn = np.arange(len(window.targets))
                    made = self._reducer.reduce(samples, in_turn, window.targets, len(scores.group_sizes))
                scores.record(window, made)
                yield window

    def _sampled_logits(self, window: Window, padded_length: int) -> Iterator[Tensor]:
        padding = padded_length - len(window.ids)
        ids = torch.from_numpy(np.pad(window.ids, (0, padding)))
        predictions = len(window.targets)
        at_once = self.samples_at_once(len(ids))
        for done in range(0, self.samples, at_once):
            copies = min(at_once, self.samples - done)
            yield from self.logits(ids.expand(copies, -1), predictions + padding)[:, :predictions]

    def _try_bf16(self, rounded_model: Model) -> None:
        """Switch to bf16 if, on a short sentence with the same noise, it rounds by under a quarter of the error."""
        trial = copy.copy(self)
        trial.samples = min(self.samples, PROBE_SAMPLES)
        if trial.samples == 1:
            return
        (exact,) = trial.score([PROBE])
        trial.model = rounded_model
        (rounded,) = trial.score([PROBE])

        shares = exact.word_shares(len(PROBE))
        squared_rounding = np.nanmean((exact.surprisal(shares, True) - rounded.surprisal(shares, True)) ** 2)
        squared_error = np.nanmean(exact.standard_error(shares, True) ** 2) * trial.samples / self.samples
        if squared_rounding < squared_error / 4**2:
            self.model = rounded_model
            self.dtype = torch.bfloat16
