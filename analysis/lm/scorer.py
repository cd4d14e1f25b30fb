"""Running any causal language model over the windows of texts, once or once for each noise sample."""

import copy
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
from ...common.inference import batches_by_length, may_replace_layers, parted
from ...common.loading import Model, Tokenizer, check_vocabulary, dtype_name
from ...common.messages import log
from ...common.prefixes import batches_by_prefix, once_per_prefix
from ...errors import InputError
from ...memory import abilities
from ..options import ScoringOptions
from .alignment import Aligned, align
from .model_traits import Noise, find_noise, require_causal, require_trained_noise, start_token, window_size
from .reduction import Extras, Reducer, Tally
from .sampling import Sampling
from .scores import Predictions, TextScores
from .windows import Sliding, Window

PROBE_SENTENCE = "The old man who had lived beside the river for years was never seen in the town again."
PROBE = PROBE_SENTENCE.split()
PROBE_SAMPLES = 12
LEAST_ROUNDING = 0.001  # nats. bf16 rounds a word's surprisal by more.

Job = tuple[Window, TextScores]  # a window, and the scores that it belongs to


class Scorer:
    """Scores texts so that, on one machine, a text's values depend only on the model, the options and that text.

    Args:
        temperature: what the logits are divided by, in place of any that the model has itself.
        described: what `method` says of the model.
        window: its size, if that was settled before the model got another memory.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        options: ScoringOptions,
        extras: Extras | None = None,
        temperature: float | None = None,
        described: dict[str, Any] | None = None,
        window: int | None = None,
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

        window = window or window_size(config, options)
        require_trained_noise(config, window, options)
        stride = options.stride or max(1, window // 2)
        if stride > window + 1:  # A window may have lost one position, which the model never learned.
            raise InputError(f"The stride ({stride}) must fit the window ({window}).")
        stride = min(stride, window)
        start = start_token(config.get_text_config(), tokenizer, options, vocab_size)
        self.sliding = Sliding([] if start is None else [start], window, stride, options.context_words)

        if model.dtype in (torch.bfloat16, torch.float16) and options.dtype == "float32":
            model = copy.deepcopy(model).float()  # Half precision rounds GPT-2's surprisal by a tenth of a nat.
        self._parted = parted(model)
        self.device = model.device
        self.dtype = model.dtype
        self.batch_tokens = 2048 if model.device.type == "cpu" else 8192

        head = model.get_output_embeddings().weight
        self._reducer = Reducer(tokenizer, head, extras or Extras(), averages_entropies=options.convention == "paper")
        self.starts_with_space = self._reducer.starts_with_space

        is_known_architecture = self._shares_prefixes = may_replace_layers(model)
        self.noise = Noise(present=abilities(config).is_sampled, differs_by_row=True)
        if not is_known_architecture and not self.noise.present:
            (probe,) = self._align([PROBE], None)
            self.noise = find_noise(self.model, torch.from_numpy(probe.ids[:window]))
        self.sampling = Sampling.of(options) if self.noise.present else Sampling(samples=1)
        # Only our own noise can be paired. A hook might add other noise, to what the samples would share.
        self._pairs_noise = is_known_architecture and self.sampling.is_paired
        may_round = (
            is_known_architecture
            and self.noise.present
            and options.precision == "auto"
            and model.dtype == torch.float32
        )
        if may_round and fast_at_bf16(self.device):
            self._try_bf16(model)

    @property
    def model(self) -> Model:
        return self._parted.body

    @property
    def samples(self) -> int:
        return self.sampling.samples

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
            "target_error": self.sampling.target_error,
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
            first_round = self.sampling.first_round(max((len(aligned[i].ids) for i in group), default=0))
            scores = {i: TextScores(aligned[i], plans[i], first_round, self.starts_with_space, ranks) for i in group}
            jobs = [[(window, scores[i]) for window in plans[i].windows] for i in group]
            for window in run(jobs):
                if bar is not None:
                    bar.update(words_a_prediction * len(window.targets))
            for text in scores.values():
                text.leave_unscored(text.aligned.ids == unknown)
                yield text

    def last_logits(self, ids: Tensor) -> Tensor:
        """The logits after each row."""
        return self._logits(self._parted.states(ids, keep=1)[:, 0])

    @torch.inference_mode()
    def _logits(self, states: Tensor) -> Tensor:
        logits = self._parted.head(states)
        return logits if self._further_temperature == 1 else logits / self._further_temperature

    @contextmanager
    def seeded(self, *key: object) -> Iterator[None]:
        """Noise that depends on the seed and the key alone, and leaves the caller's random numbers as they were."""
        with own_random_numbers(int(digest([self.options.seed, *key]), 16), self.device):
            yield

    def samples_at_once(self, length: int) -> int:
        """An even number where the rows of a batch are samples, so that no pair is parted."""
        return 2 * max(1, self.batch_tokens // (2 * length)) if self.noise.differs_by_row else 1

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
            with once_per_prefix(self.model, [window.ids.tolist() for window in windows]) as first_places:
                states = self._parted.states(ids, keep=0)
            needed, rows = np.unique(first_places[predicts], return_inverse=True)
            states = states.flatten(0, 1)[needed]
        else:
            skipped = int(predicts.any(0).argmax())
            states = self._parted.states(ids, keep=ids.shape[1] - skipped).flatten(0, 1)
            rows = np.flatnonzero(predicts[:, skipped:])
        targets = np.concatenate([window.targets for window in windows])
        tally = Tally(self._reducer, self._logits, len(states), rows, targets, group_sizes=np.ones(1, int))
        tally.add(states[None], groups=np.zeros(1, int), rows=np.arange(len(states)))
        return tally.predictions()

    def _score_sampled(self, texts: list[list[Job]]) -> Iterator[Window]:
        """Each window in turn. Those of an item's texts go in step, with one seed and one shape, and so one noise."""
        for in_step in zip_longest(*texts):
            jobs = [job for job in in_step if job is not None]
            windows = [window for window, _ in jobs]
            for (window, scores), made in zip(
                jobs, self._predict_sampled(windows, jobs[0][1].first_round), strict=True
            ):
                scores.record(window, made)
                yield window

    def _predict_sampled(self, windows: list[Window], first_round: np.ndarray) -> list[Predictions]:
        """The tallies have a row for each position, but for the first ones, which are only context."""
        key = sorted(window.ids.tolist() for window in windows)
        length = max(map(len, key))
        skipped = min(len(window.ids) - len(window.targets) for window in windows)
        streams = self.sampling.streams
        tallies = []
        for window in windows:
            rows = np.arange(len(window.ids))[-len(window.targets) :] - skipped
            sizes = np.bincount(first_round)
            tallies.append(Tally(self._reducer, self._logits, length - skipped, rows, window.targets, sizes, streams))

        def sample(groups: np.ndarray, rows: np.ndarray, *stage: int) -> None:
            for window, tally in zip(windows, tallies, strict=True):
                ids = torch.from_numpy(np.pad(window.ids, (0, length - len(window.ids))))
                with self.seeded(*key, *stage):
                    self._add_samples(tally, ids[: skipped + rows[-1] + 1], groups, rows)

        sample(first_round, np.arange(length - skipped))
        if self.sampling.target_error is not None:
            variances = [tally.relative_variance(window.closes) for window, tally in zip(windows, tallies, strict=True)]
            for stream, needed in enumerate(self.sampling.rounds(np.max(variances, 0))):
                for done in range(1, needed.max()):
                    sample(first_round[first_round % streams == stream], np.flatnonzero(needed > done), stream, done)
        return [tally.predictions() for tally in tallies]

    def _add_samples(self, tally: Tally, ids: Tensor, groups: np.ndarray, rows: np.ndarray) -> None:
        """A sample for each entry of `groups`, of some of the tally's rows. The last of those ends `ids`."""
        at_once = self.samples_at_once(len(ids))
        keep = int(rows[-1] - rows[0]) + 1
        for start in range(0, len(groups), at_once):
            part = groups[start : start + at_once]
            if self._pairs_noise:
                states = self._parted.states(ids[None], keep, samples=len(part))
            else:
                states = self._parted.states(ids.expand(len(part), -1), keep)
            tally.add(states if len(rows) == keep else states[:, rows - rows[0]], part, rows)

    def _try_bf16(self, model: Model) -> None:
        """Switch to bf16 if, on a short sentence with the same noise, it rounds by under a quarter of the error."""
        trial = copy.copy(self)
        trial.sampling = Sampling(min(self.samples, PROBE_SAMPLES))
        if trial.samples == 1:
            return
        (exact,) = trial.score([PROBE])
        shares = exact.word_shares(len(PROBE))
        squared_error = np.nanmean(exact.standard_error(shares, True) ** 2) * trial.samples / self.samples
        bearable_rounding = squared_error**0.5 / 4
        if bearable_rounding < LEAST_ROUNDING:
            return

        trial._parted = parted(model, torch.bfloat16)
        (rounded,) = trial.score([PROBE])
        squared_rounding = np.nanmean((exact.surprisal(shares, True) - rounded.surprisal(shares, True)) ** 2)
        if squared_rounding < bearable_rounding**2:
            self._parted = trial._parted
            self.dtype = torch.bfloat16
