"""Reusing freed memory while our work runs, and giving it back afterwards.

glibc maps each large tensor anew and zeroes it page by page, which takes a quarter of a CPU training step.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")

# The parameters of mallopt(3).
TRIM_THRESHOLD = -1
MMAP_THRESHOLD = -3
MMAP_MAX = -4
KEEPING = {MMAP_MAX: 0, TRIM_THRESHOLD: 2**31 - 1}
# glibc raises both thresholds by itself until mallopt is first called. These are the values at which it would stop.
USUAL = {MMAP_MAX: 65536, MMAP_THRESHOLD: 32 * 2**20, TRIM_THRESHOLD: 64 * 2**20}

_lock = threading.Lock()
_holders = 0


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory for reuse until the outermost such block ends. It also serves as a decorator."""
    global _holders
    if not _is_ours_to_set():
        yield
        return
    libc = ctypes.CDLL(None)
    with _lock:
        _holders += 1
        _configure(libc, KEEPING)
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _configure(libc, USUAL)
                libc.malloc_trim(0)


def each_reusing_memory(items: Iterator[Item]) -> Iterator[Item]:
    """The same items. The setting holds while each is made, and not while the caller has it."""
    while True:
        with reusing_memory():
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


def _is_ours_to_set() -> bool:
    user_has_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    return platform.libc_ver()[0] == "glibc" and not user_has_tuned


def _configure(libc: ctypes.CDLL, settings: dict[int, int]) -> None:
    for parameter, value in settings.items():
        libc.mallopt(parameter, value)
