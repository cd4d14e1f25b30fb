"""What a language model's predictions and attention look like: their geometry, and their reach."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

from ...errors import InputError
from .alignment import align
from .scorer import Scorer

COMPONENTS = 50


class Attention(NamedTuple):
    shares: np.ndarray  # [layers, distances]
    uniform: np.ndarray  # [distances]: what they would be if each token attended equally to all that it sees


def _token_rows(scorer: Scorer, texts: Sequence[str]) -> list[list[int]]:
    aligned = align(scorer.tokenizer, [text.split() for text in texts], " ")
    return [scorer.sliding.start_ids + text.ids.tolist() for text in aligned]


def prediction_vectors(scorer: Scorer, prompts: Sequence[str]) -> np.ndarray:
    """The log-probability of every token after each prompt, averaged over the noise."""
    rows = [row[-scorer.sliding.window :] for row in _token_rows(scorer, prompts)]
    by_length = defaultdict(list)  # Prompts of one length share batches, which then need no padding.
    for index, row in enumerate(rows):
        by_length[len(row)].append(index)
    vectors = torch.zeros(len(rows), len(scorer.starts_with_space))
    with scorer.seeded("prompts"):
        for length, indices in sorted(by_length.items()):
            passes = torch.tensor(indices).repeat_interleave(scorer.samples)
            for batch in passes.split(scorer.samples_at_once(length)):
                logits = scorer.last_logits(torch.tensor([rows[index] for index in batch.tolist()]))
                vectors.index_add_(0, batch, logits.float().log_softmax(-1).cpu(), alpha=1 / scorer.samples)
    return vectors.numpy()


def geometry(vectors: Mapping[str, np.ndarray], labels: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each model's compression and silhouette, and its prompts on the first two principal components.

    The vectors are standardised over all the models together, so the figures compare within one call only.
    """
    if len({matrix.shape for matrix in vectors.values()}) > 1:
        raise InputError("Geometry compares models with the same vocabulary, and these differ.")
    mean = np.mean([matrix.mean(0) for matrix in vectors.values()], 0)
    deviation = np.sqrt(np.mean([((matrix - mean) ** 2).mean(0) for matrix in vectors.values()], 0)).clip(min=1e-12)
    summary, points = [], []
    for name, matrix in vectors.items():
        reduced = PCA(min(COMPONENTS, *matrix.shape), random_state=0).fit_transform((matrix - mean) / deviation)
        summary.append(
            {"model": name, "compression": pdist(reduced).mean(), "silhouette": silhouette_score(reduced, labels)}
        )
        points.append(pd.DataFrame({"model": name, "label": labels, "pc1": reduced[:, 0], "pc2": reduced[:, 1]}))
    return pd.DataFrame(summary), pd.concat(points, ignore_index=True)


@torch.inference_mode()
def attention_by_distance(scorer: Scorer, texts: Sequence[str]) -> Attention | None:
    """The share of attention at each distance, over all heads and tokens of the texts.

    A model without attention weights, such as Mamba or RWKV, gives None.
    """
    if not getattr(scorer.model, "returns_attentions", False):
        scorer.model.set_attn_implementation("eager")  # the others return no weights
    size = min(scorer.sliding.window, 512)
    windows = [row[start : start + size] for row in _token_rows(scorer, texts) for start in range(0, len(row), size)]
    total = np.zeros((scorer.model.config.get_text_config().num_hidden_layers, max(map(len, windows))))
    uniform = np.zeros(total.shape[1])
    with scorer.seeded("attention"):
        for ids in windows:
            index = np.arange(len(ids))
            distance = (index[:, None] - index).clip(min=0).ravel()  # later keys have no weight
            uniform[: len(ids)] += np.cumsum(1 / (index[::-1] + 1))[::-1]  # Query q gives 1/(q + 1) to each distance.
            output = scorer.model.base_model(torch.tensor([ids], device=scorer.device), output_attentions=True)
            attentions = getattr(output, "attentions", None) or ()
            if len(attentions) != len(total) or any(weights is None or weights.ndim != 4 for weights in attentions):
                return None
            for layer, weights in enumerate(attentions):
                total[layer] += np.bincount(distance, weights[0].float().mean(0).cpu().ravel(), total.shape[1])
    return Attention(total / total.sum(1, keepdims=True), uniform / uniform.sum())
