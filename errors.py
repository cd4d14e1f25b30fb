"""The error for faults that a user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the remedy."""


class IdleOption(InputError):
    """An option was given that would be ignored. `option` is its keyword."""

    option = ""


@contextmanager
def as_input_error() -> Iterator[None]:
    """For the checks of configs and models, which travel without this file and so raise a plain ValueError."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise InputError(str(error)) from error
