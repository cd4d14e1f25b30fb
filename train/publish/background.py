"""Pushing checkpoints while training goes on."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...common.messages import log
from ...errors import InputError


class BackgroundPush:
    """Uploads one checkpoint at a time. If several wait for a slow upload, only the newest goes."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1)
        self._pushes: list[Future[None]] = []

    def start(self, checkpoint: Path, upload: Callable[[Path], Any]) -> None:
        """Upload a copy without the optimiser's state, since Trainer may delete the checkpoint meanwhile."""
        copy = TemporaryDirectory(prefix=".push-", dir=checkpoint.parent)
        shutil.copytree(checkpoint, copy.name, ignore=shutil.ignore_patterns("*.pt"), dirs_exist_ok=True)
        self._pushes = [push for push in self._pushes if not push.cancel() and not push.done()]
        push = self._worker.submit(_upload_or_warn, upload, Path(copy.name))
        push.add_done_callback(lambda _: copy.cleanup())
        self._pushes.append(push)

    def finish(self) -> None:
        wait(self._pushes)


def _upload_or_warn(upload: Callable[[Path], Any], folder: Path) -> None:
    try:
        upload(folder)
    except (InputError, OSError) as error:
        log.warning("%s Training goes on.", error)
