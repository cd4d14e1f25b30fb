"""Messages and progress. Both go to standard error, so that standard output holds only tables."""

import logging
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("cogformers")


def progress(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A progress bar, shown on a terminal once the work has taken a second."""
    return tqdm(items, disable=None if log.isEnabledFor(logging.INFO) else True, delay=1, leave=False, **options)
