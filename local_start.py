"""How a new WMGPT2 starts under our recipe. The paper has none of this. This file is copied into checkpoints.

GPT-2's random start attends uniformly. That averages the noise away, so a short run never learns to attend anywhere.
This start has every head attend near the previous token, which it remembers well. It changes no equation.
"""

import torch
from torch import Tensor

# Values start this much larger and their output projection this much smaller. Without noise that is the same function.
VALUE_GAIN = 8.0

POSITION_FEATURES = 32  # the most features that hold sinusoids
FREQUENCIES = (1.5, 0.015)  # radians a token, of the fastest and the slowest sinusoid
AMPLITUDE = 5.0  # of the sinusoids, in standard deviations of the random weights
TOKEN_GAIN = 2.5  # of the token embeddings
TOKEN_SHARE = 0.3  # what they keep in the sinusoids' features
SHARPNESS = 1.0  # a head's score for the previous token, if its sinusoids had an amplitude of 1


def _frequencies(width: int, heads: int) -> Tensor:
    pairs = min(POSITION_FEATURES, width // heads, width // 2) // 2
    fastest, slowest = FREQUENCIES
    steps = torch.linspace(0, 1, pairs, dtype=torch.float32)  # whatever the model's dtype
    return fastest * (slowest / fastest) ** steps


@torch.no_grad()
def start_embeddings(tokens: Tensor, positions: Tensor, heads: int, deviation: float) -> None:
    """Put sinusoids in the first features of the position table, and make room for them in the token table."""
    length, width = positions.shape
    angles = torch.arange(length)[:, None] * _frequencies(width, heads)
    sinusoids = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    features = sinusoids.shape[1]
    positions[:, :features] = AMPLITUDE * deviation * sinusoids
    tokens *= TOKEN_GAIN
    tokens[:, :features] *= TOKEN_SHARE


@torch.no_grad()
def start_attention(inputs: Tensor, output: Tensor, heads: int, scale: float) -> None:
    """Have each key read its own position's sinusoids, and each query those of the position before it.

    Args:
        inputs: the weight of the queries, keys and values, [width, 3 · width].
        output: the weight of the output projection.
        scale: what attention multiplies its scores by.
    """
    width = len(inputs)
    queries, keys, values = inputs.unflatten(1, (3, heads, -1)).unbind(1)  # each is [width, heads, head size]
    values *= VALUE_GAIN
    output /= VALUE_GAIN

    frequencies = _frequencies(width, heads)
    for pair, frequency in enumerate(frequencies):
        cos, sin = frequency.cos(), frequency.sin()
        one_step_back = torch.stack([cos, sin, -sin, cos]).view(2, 2)
        strength = (SHARPNESS / (len(frequencies) * scale)) ** 0.5
        features = slice(2 * pair, 2 * pair + 2)
        queries[features, :, features] += strength * one_step_back[:, None].to(inputs)
        keys[features, :, features] += strength * torch.eye(2)[:, None].to(inputs)
