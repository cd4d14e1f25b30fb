"""The error for faults that a user can mend, and how its messages name options."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

RENAMED_FLAGS = {"from_model": "from", "arguments": "set"}  # keywords that have another name on the command line
_naming_flags = ContextVar("naming_flags", default=False)


class InputError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the remedy."""


class IdleOption(InputError):
    """An option was given that would be ignored."""

    keyword = ""


def flag(keyword: str) -> str:
    return "--" + RENAMED_FLAGS.get(keyword, keyword).replace("_", "-")


def option(keyword: str, value: object = None) -> str:
    """An option as the user would type it: `time_unit='s'` in Python, and --time-unit s on the command line."""
    if not _naming_flags.get():
        return f"`{keyword}`" if value is None else f"`{keyword}={value!r}`"
    if value is None or value is True:
        return flag(keyword)
    if value is False:
        return flag(f"no_{keyword}")
    return f"{flag(keyword)} {value}"


@contextmanager
def naming_flags(on: bool = True) -> Iterator[None]:
    """Have `option` give flags inside the block."""
    before = _naming_flags.set(on)
    try:
        yield
    finally:
        _naming_flags.reset(before)


@contextmanager
def as_input_error() -> Iterator[None]:
    """For the checks of configs and models. Checkpoints carry those without this file, so they raise ValueError."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise InputError(str(error)) from error
