"""Surprisal from any causal language model: windows, noise samples and the word-boundary correction."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ...classification.examples import batches_by_length
from ...common.files import digest
from ...common.hardware import fast_at_bf16, own_random_numbers
from ...common.inference import has_fast_twin, inference_twin
from ...common.messages import log, progress
from ...errors import InputError
from ..options import ScoringOptions
from .alignment import Aligned, align, word_initial_tokens
from .model_traits import Noise, end_tokens, find_noise, start_token, window_size

GROUPS = 100  # Samples are pooled in this many groups, so that memory does not grow with their number.
GROUP_TOKENS = 5_000_000  # A text of over 50,000 tokens has fewer groups, down to …
FEWEST_GROUPS = 10
PROBE = "The old man who had lived beside the river for years was never seen in the town again."


class Window(NamedTuple):
    """Tokens that the model reads at once, and where the predictions at the last of them go."""

    ids: np.ndarray
    targets: np.ndarray  # the token that follows each scored position
    masses: np.ndarray  # [groups, scored, 3]: the probability of the target, of a word boundary, and of no space
    entropy: np.ndarray  # [scored]


@dataclass
class TextScores:
    """A scored text. Given shares, its methods sum over any runs of tokens, in nats."""

    aligned: Aligned
    at: np.ndarray  # For each token, the row of `masses` that predicts it. The next row is the prediction after it.
    masses: np.ndarray  # as in Window, summed over each group's samples
    entropy: np.ndarray
    samples: np.ndarray  # in each group
    opens: np.ndarray  # for each token, the column of `masses` that holds B before it, or 0 where B is 1
    closes: np.ndarray  # whether B applies after it

    def word_shares(self, words: int) -> Any:
        """[words, tokens]: how much of each token is each word's. One that spans words is shared equally."""
        spans = self.aligned.last - self.aligned.first + 1
        token = np.repeat(np.arange(len(spans)), spans)
        word = self.aligned.first[token] + np.arange(len(token)) - (spans.cumsum() - spans)[token]
        return sparse.csr_array((1 / spans[token], (word, token)), (words, len(spans)))

    def surprisal(self, shares: Any, corrected: bool) -> np.ndarray:
        mean = self.masses.sum(0, keepdims=True) / self.samples.sum()
        return (shares @ self._token_surprisal(mean, corrected).T)[:, 0]

    def word_bits(self, words: int, corrected: bool) -> np.ndarray:
        """Each word's surprisal in bits, which is NaN for a word without tokens."""
        shares = self.word_shares(words)
        return np.where(shares.sum(1) > 0, self.surprisal(shares, corrected), np.nan) / np.log(2)

    def standard_error(self, shares: Any, corrected: bool) -> np.ndarray:
        """The Monte Carlo error of `surprisal`, by the jackknife over groups of samples."""
        if len(self.samples) == 1:
            return np.full(shares.shape[0], np.nan)
        total = self.masses.sum(0)
        estimates = []
        for masses, samples in zip(self.masses, self.samples, strict=True):
            others = np.maximum(total - masses, total * 1e-15) / (self.samples.sum() - samples)
            estimates.append(shares @ self._token_surprisal(others[None], corrected)[0])
        return np.std(estimates, 0) * np.sqrt(len(self.samples) - 1)

    def _token_surprisal(self, masses: np.ndarray, corrected: bool) -> np.ndarray:
        logs = np.log(masses.clip(np.finfo(float).tiny, 1))
        surprisal = -logs[:, self.at, 0]
        if corrected:
            surprisal = np.maximum(surprisal + np.where(self.opens > 0, logs[:, self.at, self.opens], 0), 0)
            surprisal -= np.where(self.closes, logs[:, self.at + 1, 1], 0)
        return surprisal + 0.0  # not −0.0


class Scorer:
    """Scores texts so that a text's values depend on nothing but the model, the options and the text itself."""

    def __init__(self, model: Any, tokenizer: Any, options: ScoringOptions, entropy: bool = False) -> None:
        config = model.config.get_text_config()
        reads_ahead = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
            config, "is_decoder", False
        )
        if reads_ahead or not model.can_generate():
            raise InputError(f"Surprisal needs a causal language model, and this is a {type(model).__name__}.")
        self.tokenizer, self.options, self.with_entropy = tokenizer, options, entropy
        self.as_paper = options.convention == "paper"
        self.window = window_size(config, options)
        self.stride = options.stride or max(1, self.window // 2)
        if self.stride > self.window:
            raise InputError(f"The stride ({self.stride}) must fit the window ({self.window}).")
        vocab_size = model.get_output_embeddings().weight.shape[0]
        if tokenizer.vocab_size > vocab_size:  # Added tokens may lie past the embeddings, as long as no text has one.
            raise InputError(f"The tokenizer has {len(tokenizer):,} tokens, and the model only {vocab_size:,}.")
        start = start_token(config, tokenizer, options, vocab_size)
        self.start = [] if start is None else [start]

        if model.dtype in (torch.bfloat16, torch.float16) and options.dtype == "float32":
            model = copy.deepcopy(model).float()  # Half precision rounds GPT-2's surprisal by a tenth of a nat.
        self.device, self.tokens = model.device, 2048 if model.device.type == "cpu" else 8192
        tokens = np.arange(vocab_size)
        self.is_initial = np.isin(tokens, word_initial_tokens(tokenizer))
        boundary = self.is_initial | np.isin(tokens, end_tokens(tokenizer))
        exact = torch.promote_types(model.dtype, torch.float32)
        self.kinds = torch.tensor(np.stack([boundary, ~self.is_initial]), dtype=exact, device=self.device)
        self.keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.model = inference_twin(model)

        is_known = has_fast_twin(model)
        self.noise = Noise(present=bool(getattr(config, "memory_noise", False)), differs_by_row=True)
        if not is_known and not self.noise.present:
            (probe,) = self._align([PROBE.split()], None)
            self.noise = find_noise(self.model, torch.from_numpy(probe.ids[: self.window]))
        self.noisy = self.noise.present
        self.samples = options.samples if self.noisy else 1
        self.dtype = model.dtype
        may_round = is_known and self.noisy and options.precision == "auto" and model.dtype == torch.float32
        if may_round and fast_at_bf16(self.device):
            self._try_bf16(inference_twin(model, torch.bfloat16))

    def method(self) -> dict[str, Any]:
        """What a methods section needs to know of these scores."""
        return {
            "model": self.model.name_or_path or type(self.model).__name__,
            "revision": self.options.revision,
            "window": self.window,
            "stride": self.stride,
            "context_words": self.options.context_words,
            "start_token": self.tokenizer.convert_ids_to_tokens(self.start[0]) if self.start else None,
            "samples": self.samples,
            "seed": self.options.seed if self.noisy else None,
            "boundary_correction": self.options.boundary_correction,
            "convention": self.options.convention,
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def _try_bf16(self, rounded: Any) -> None:
        """Switch to bf16 if, on a short sentence with the same noise, it rounds by under a quarter of the error."""
        exact, samples, self.samples = self.model, self.samples, min(self.samples, 16)
        words, scores = PROBE.split(), list[TextScores]()
        for self.model in (exact, rounded):
            scores += self.score([words])
        shares = scores[0].word_shares(len(words))
        rounding = np.nanmean((scores[0].surprisal(shares, True) - scores[1].surprisal(shares, True)) ** 2)
        variance = (
            np.nanmean(scores[0].standard_error(shares, True) ** 2) * self.samples / samples if samples > 1 else 0
        )
        self.model, self.samples = exact, samples
        if rounding < variance / 16:
            self.model, self.dtype = rounded, torch.bfloat16

    def _align(self, texts: Sequence[Sequence[str]], separator: str | None) -> list[Aligned]:
        aligned = align(self.tokenizer, texts, separator, leading_space=self.as_paper)
        highest = max((text.ids.max(initial=0) for text in aligned), default=0)
        if highest >= len(self.is_initial):
            token = self.tokenizer.convert_ids_to_tokens(int(highest))
            raise InputError(f"The text holds {token!r}, a token that the tokenizer has and the model lacks.")
        return aligned

    def score(self, texts: Sequence[Sequence[str]], separator: str | None = None) -> Iterator[TextScores]:
        """Score texts, each a list of words."""
        aligned, unknown = self._align(texts, separator), self.tokenizer.unk_token_id
        if count := sum(len(set(text.first[text.ids == unknown])) for text in aligned):
            log.warning("Words that the tokenizer does not know, and that have no surprisal: %s.", f"{count:,}")
        with progress(total=sum(len(text.ids) for text in aligned), unit="token") as bar:
            # A noisy model's batches are samples of one window, so that even its rounding is the text's own.
            for group in ([text] for text in aligned) if self.noisy else [aligned]:
                plans = [self._plan(text) for text in group]
                for done in (self._sample if self.noisy else self._read)([w for _, found in plans for w in found]):
                    bar.update(len(done.targets))
                for scores, _ in plans:
                    scores.masses[:, scores.at[scores.aligned.ids == unknown], 0] = np.nan
                    yield scores

    def _plan(self, text: Aligned) -> tuple[TextScores, list[Window]]:
        """Room for a text's scores, and the windows that fill it."""
        count, limit = len(text.ids), self.options.context_words
        # A passage is scored from its `start` on, after the context from its `begin`.
        starts = begins = np.zeros(min(count, 1), int)
        if limit is not None:
            starts = np.flatnonzero(np.diff(text.first, prepend=-1))
            begins = starts[(np.arange(len(starts)) - limit).clip(min=0)]
        stops = np.append(starts[1:], count)[: len(starts)]
        most_groups = np.clip(GROUP_TOKENS // max(count, 1), FEWEST_GROUPS, GROUPS)
        groups = np.bincount(np.arange(self.samples) % most_groups)
        masses, entropy = np.zeros((len(groups), count + len(starts), 3)), np.zeros(count + len(starts))
        windows = []
        for passage, (begin, start, stop) in enumerate(zip(begins, starts, stops, strict=True)):
            ids = np.concatenate([self.start, text.ids[begin:stop], [0]]).astype(int)  # nothing follows the last
            done = len(self.start) + start - begin - 1
            row = start + passage - done  # of position 0
            if done < 0:
                masses[:, row - 1], entropy[row - 1], done = np.nan, np.nan, 0
            while done < len(ids) - 1:
                reach = max(self.window, done + self.stride)
                end = min(reach, len(ids) - 1)
                rows = slice(row + done, row + end)
                windows.append(
                    Window(ids[reach - self.window : end], ids[done + 1 : end + 1], masses[:, rows], entropy[rows])
                )
                done = end

        initial = self.is_initial[text.ids]
        opens = (text.after_space & initial).astype(int)
        closes = np.append(opens[1:] > 0, self.is_initial.any())[:count]
        opens[:1] = np.where(initial[:1], 1, 2)
        at = np.arange(count) + np.repeat(np.arange(len(starts)), stops - starts)
        return TextScores(text, at, masses, entropy, groups, opens, closes), windows

    @torch.inference_mode()
    def logits(self, ids: Tensor, keep: int) -> Tensor:
        """The logits at the last `keep` positions."""
        options = {"logits_to_keep": keep} if self.keeps_logits else {}
        return self.model(input_ids=ids.contiguous().to(self.device), use_cache=False, **options).logits[:, -keep:]

    @contextmanager
    def seeded(self, *key: object) -> Iterator[None]:
        """Noise that depends on the seed and the key alone, and leaves the caller's random numbers as they were."""
        with own_random_numbers(int(digest([self.options.seed, *key]), 16), self.device):
            yield

    def _read(self, windows: list[Window]) -> Iterator[Window]:
        for indices in batches_by_length([len(window.ids) for window in windows], self.tokens, self.options.batch_size):
            batch = [windows[index] for index in indices]
            ids = pad_sequence([torch.from_numpy(window.ids) for window in batch], batch_first=True)  # causal: no mask
            skipped = min(len(window.ids) - len(window.targets) for window in batch)
            for window, logits in zip(batch, self.logits(ids, ids.shape[1] - skipped), strict=True):
                self._record(window, [logits[: len(window.ids) - skipped][-len(window.targets) :]])
                yield window

    def _sample(self, windows: list[Window]) -> Iterator[Window]:
        for window in windows:
            ids = torch.from_numpy(window.ids)
            size = max(1, self.tokens // len(ids)) if self.noise.differs_by_row else 1
            sizes = [min(size, self.samples - done) for done in range(0, self.samples, size)]
            with self.seeded(window.ids.tolist()):
                self._record(
                    window, (row for n in sizes for row in self.logits(ids.expand(n, -1), len(window.targets)))
                )
            yield window

    def _record(self, window: Window, samples: Any) -> None:
        """Reduce each sample's logits, [scored, vocabulary], to what the window keeps of them."""
        targets = torch.from_numpy(window.targets)[:, None].to(self.device)
        step = max(1, 2**19 // len(self.is_initial)) if self.device.type == "cpu" else len(targets)  # stay in the cache
        totals = torch.zeros(
            window.masses.shape, dtype=torch.float64, device="cpu" if self.device.type == "mps" else self.device
        )
        # Our entropy is that of the samples' mean distribution. The paper's is the mean of the samples' entropies.
        mean_entropy = self.kinds.new_zeros(len(targets)) if self.with_entropy and self.as_paper else None
        mean = None
        if self.with_entropy and not self.as_paper:
            mean = self.kinds.new_zeros(len(targets), len(self.is_initial))
        for index, logits in enumerate(samples):
            sums = []
            for start in range(0, len(targets), step):
                part = logits[start : start + step].to(self.kinds.dtype)
                probabilities = part.softmax(-1)
                # The target by its logarithm, since its probability can underflow.
                target = (
                    part.gather(1, targets[start : start + step])[:, 0] - part.amax(1) + probabilities.amax(1).log()
                )
                sums.append(torch.stack([target, probabilities @ self.kinds[0], probabilities @ self.kinds[1]], 1))
                if mean is not None:
                    mean[start : start + step] += probabilities / self.samples
                if mean_entropy is not None:
                    mean_entropy[start : start + step] += torch.special.entr(probabilities).sum(1) / self.samples
            masses = torch.cat(sums).to(totals.device).double()
            masses[:, 0].exp_()
            totals[index % len(totals)] += masses
        if not totals.isfinite().all():
            raise InputError("The model's predictions are not finite.")
        window.masses[:] = totals.cpu().numpy()
        if mean is not None:
            window.entropy[:] = torch.special.entr(mean).sum(1).cpu().numpy()
        if mean_entropy is not None:
            window.entropy[:] = mean_entropy.cpu().numpy()
