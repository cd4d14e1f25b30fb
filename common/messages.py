"""Messages and progress. Both go to standard error, so that standard output holds only tables."""

import logging
import sys
from collections.abc import Callable

from tqdm.auto import tqdm

log = logging.getLogger("cogformers")


def progress(total: float | Callable[[], float], unit: str, done: int = 0) -> tqdm:
    """A bar with the time left, shown on a terminal once the work has taken a second.

    A total that takes work to find may be a function, which is called only if there is a bar to show.
    """
    is_shown = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    if callable(total):
        total = total() if is_shown else 0
    layout = "{l_bar}{bar}| {n:,.0f} of {total:,.0f} {unit}s, {remaining} left"
    return tqdm(total=total, initial=done, unit=unit, bar_format=layout, disable=not is_shown, delay=1, leave=False)
