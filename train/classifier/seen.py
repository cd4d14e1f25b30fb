"""Which texts a saved classifier was trained on, so that a run that starts from it is not judged on them.

The record is a short checksum of each text. It stays in the run's folder, and is never pushed.
"""

import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from ..recipe import Start

FILE = ".trained_on.npy"


def checksums(texts: pd.DataFrame) -> np.ndarray:
    rows = texts.itertuples(index=False, name=None)
    return np.array([zlib.crc32("\0".join(row).encode(errors="replace")) for row in rows], np.uint32)


def seen_by(start: Start | None) -> np.ndarray:
    """Nothing is known of a model on the Hub."""
    if start is None or not Path(start.name, FILE).is_file():
        return np.empty(0, np.uint32)
    return np.load(Path(start.name, FILE))


def record(folder: Path, texts: pd.DataFrame, seen_before: np.ndarray) -> None:
    np.save(folder / FILE, np.union1d(seen_before, checksums(texts)))
