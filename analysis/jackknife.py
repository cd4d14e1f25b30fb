"""The Monte Carlo error of anything that is estimated from noise samples."""

import numpy as np


def jackknife_error(replicates: np.ndarray) -> np.ndarray:
    """The standard error of an estimate, from its values as each part of the samples is left out."""
    return np.std(replicates, 0) * np.sqrt(len(replicates) - 1)
