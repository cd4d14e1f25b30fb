"""Running any causal language model over the windows of texts, once or once for each noise sample."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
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
from ...common.inference import batches_by_prefix, for_inference, may_replace_layers, sharing_prefixes
from ...common.loading import Model, Tokenizer, check_vocabulary, dtype_name
from ...common.messages import log
from ...errors import InputError
from ...memory import abilities
from ..options import ScoringOptions
from .alignment import Aligned, align, word_initial_tokens
from .model_traits import Noise, end_tokens, find_noise, require_causal, start_token, window_size
from .scores import Masses, TextScores
from .windows import Sliding, Window

PROBE_SENTENCE = "The old man who had lived beside the river for years was never seen in the town again."
PROBE = PROBE_SENTENCE.split()
PROBE_SAMPLES = 16
CPU_LOGITS_AT_ONCE = 2**19  # so that they stay in the cache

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
        entropy: bool = False,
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
        self.with_entropy = entropy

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

        # Which tokens of the vocabulary count toward each of the masses.
        tokens = np.arange(vocab_size)
        self.starts_with_space = np.isin(tokens, word_initial_tokens(tokenizer))
        is_boundary = self.starts_with_space | np.isin(tokens, end_tokens(tokenizer))
        exact = torch.promote_types(model.dtype, torch.float32)
        self._is_boundary = torch.tensor(is_boundary, dtype=exact, device=self.device)
        self._has_no_space = torch.tensor(~self.starts_with_space, dtype=exact, device=self.device)

        is_known_architecture = may_replace_layers(model)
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
        for group in groups:
            scores = {i: TextScores(aligned[i], plans[i], self.samples, self.starts_with_space) for i in group}
            jobs = [[(window, scores[i]) for window in plans[i].windows] for i in group]
            for window in run(jobs):
                if bar is not None:
                    bar.update(words_a_prediction * len(window.targets))
            for text in scores.values():
                text.leave_unscored(text.aligned.ids == unknown)
                yield text

    @torch.inference_mode()
    def logits(self, ids: Tensor, keep: int) -> Tensor:
        """The logits at the last `keep` positions."""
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
        """One pass over each window, in batches of windows that begin alike."""
        jobs = list(chain.from_iterable(texts))
        rows = [window.ids.tolist() for window, _ in jobs]
        for indices in batches_by_prefix(rows, self.batch_tokens, self.options.batch_size):
            batch = [jobs[index] for index in indices]
            # Attention is causal, so padding on the right needs no mask.
            ids = pad_sequence([torch.from_numpy(window.ids) for window, _ in batch], batch_first=True)
            skipped = min(len(window.ids) - len(window.targets) for window, _ in batch)
            with sharing_prefixes(self.model, [rows[index] for index in indices]):
                batch_logits = self.logits(ids, ids.shape[1] - skipped)
            for (window, scores), logits in zip(batch, batch_logits, strict=True):
                unpadded = logits[: len(window.ids) - skipped]
                self._record(window, scores, [unpadded[-len(window.targets) :]])
                yield window

    def _score_sampled(self, texts: list[list[Job]]) -> Iterator[Window]:
        """A pass over each window for each noise sample. With one seed and one shape, the texts get the same noise."""
        for in_step in zip_longest(*texts):
            jobs = [job for job in in_step if job is not None]
            rows = sorted(window.ids.tolist() for window, _ in jobs)
            for window, scores in jobs:
                with self.seeded(*rows):
                    self._record(window, scores, self._sampled_logits(window, max(map(len, rows))))
                yield window

    def _sampled_logits(self, window: Window, padded_length: int) -> Iterator[Tensor]:
        padding = padded_length - len(window.ids)
        ids = torch.from_numpy(np.pad(window.ids, (0, padding)))
        predictions = len(window.targets)
        at_once = self.samples_at_once(len(ids))
        for done in range(0, self.samples, at_once):
            copies = min(at_once, self.samples - done)
            yield from self.logits(ids.expand(copies, -1), predictions + padding)[:, :predictions]

    def _record(self, window: Window, scores: TextScores, samples: Iterable[Tensor]) -> None:
        """Reduce each sample's logits, [predictions, vocabulary], to what the text keeps of them."""
        targets = torch.from_numpy(window.targets).to(self.device)
        groups = len(scores.group_sizes)
        device = "cpu" if self.device.type == "mps" else self.device  # MPS has no float64.
        sums = torch.zeros(len(Masses._fields), groups, len(targets), dtype=torch.float64, device=device)
        entropy = _Entropy(self, len(targets)) if self.with_entropy else None
        step = max(1, CPU_LOGITS_AT_ONCE // len(self._is_boundary)) if self.device.type == "cpu" else len(targets)

        for sample, logits in enumerate(samples):
            parts = []
            for start in range(0, len(targets), step):
                rows = slice(start, start + step)
                part = logits[rows].to(self._is_boundary.dtype)
                probabilities = part.softmax(-1)
                # The target by its logarithm, since its probability can underflow in fp32.
                # The softmax's normaliser follows from its largest term.
                below_highest = part.gather(1, targets[rows, None])[:, 0] - part.amax(1)
                log_target = below_highest + probabilities.amax(1).log()
                boundary = probabilities @ self._is_boundary
                no_space = probabilities @ self._has_no_space
                parts.append(torch.stack([log_target, boundary, no_space]))
                if entropy is not None:
                    entropy.add(rows, probabilities)
            masses = torch.cat(parts, 1).to(device).double()
            masses[0].exp_()
            sums[:, sample % groups] += masses

        if not sums.isfinite().all():
            raise InputError("The model's predictions are not finite.")
        scores.record(window, Masses(*sums.cpu().numpy()), None if entropy is None else entropy.result())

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


class _Entropy:
    """Ours is the entropy of the samples' mean distribution. The paper's is the mean of the samples' entropies."""

    def __init__(self, scorer: Scorer, predictions: int) -> None:
        self.as_paper = scorer.options.convention == "paper"
        self.samples = scorer.samples
        width = 1 if self.as_paper else len(scorer.starts_with_space)
        self.mean = scorer._is_boundary.new_zeros(predictions, width)

    def add(self, rows: slice, probabilities: Tensor) -> None:
        value = torch.special.entr(probabilities).sum(1, keepdim=True) if self.as_paper else probabilities
        self.mean[rows] += value / self.samples

    def result(self) -> np.ndarray:
        terms = self.mean if self.as_paper else torch.special.entr(self.mean)
        return terms.sum(1).cpu().numpy()
