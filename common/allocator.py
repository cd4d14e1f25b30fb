"""Reusing freed memory while our work runs, and giving it back afterwards.

glibc maps each large tensor anew and zeroes it page by page, which takes a quarter of a CPU training step.
"""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")

# The parameters of mallopt(3).
TRIM_THRESHOLD = -1
MMAP_THRESHOLD = -3
MMAP_MAX = -4
KEEPING = {MMAP_MAX: 0, TRIM_THRESHOLD: 2**31 - 1}
# glibc raises both thresholds by itself until mallopt is first called. These are the values at which it would stop.
USUAL = {MMAP_MAX: 65536, MMAP_THRESHOLD: 32 * 2**20, TRIM_THRESHOLD: 64 * 2**20}
# Less than this is not given back, since mapping it again would double the time of a small call.
WORTH_GIVING_BACK = 200 * 2**20

_lock = threading.Lock()
_holders = 0
_resident_after_trim = 0


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory for reuse until the outermost such block ends. It also serves as a decorator."""
    global _holders, _resident_after_trim
    if not _is_ours_to_set():
        yield
        return
    libc = ctypes.CDLL(None)
    with _lock:
        _resident_after_trim = min(_resident_after_trim or _resident(), _resident())
        _holders += 1
        _configure(libc, KEEPING)
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _configure(libc, USUAL)
                _give_back(libc)


def each_reusing_memory(items: Iterator[Item]) -> Iterator[Item]:
    """The same items. The setting holds while each is made, and not while the caller has it."""
    while True:
        with reusing_memory():
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _give_back(libc: ctypes.CDLL) -> None:
    global _resident_after_trim
    if _resident() - _resident_after_trim > WORTH_GIVING_BACK:
        libc.malloc_trim(0)
        _resident_after_trim = _resident()


def _is_ours_to_set() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    user_has_tuned = re.search(r"malloc[._](mmap|trim)", " ".join([*os.environ, tunables]), re.IGNORECASE)
    return platform.libc_ver()[0] == "glibc" and not user_has_tuned


def _configure(libc: ctypes.CDLL, settings: dict[int, int]) -> None:
    for parameter, value in settings.items():
        libc.mallopt(parameter, value)
