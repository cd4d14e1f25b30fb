"""A training run's folder: whose it is, where it resumes, and how its model appears."""

import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..common.files import read_json, write_json
from ..common.loading import damage
from ..errors import InputError, option
from .results import RunResults

IDENTITY = "run.json"
RESULTS = "all_results.json"
LOCK = ".lock"
SOURCE = "from_fingerprint"  # In an identity, that of the model to start from. Format 1 has none.


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """What changed between two nested descriptions, in words."""
    found = []
    for name in dict.fromkeys([*old, *new]):
        before = old.get(name)
        after = new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            found += differences(before, after, f"{prefix}{name}.")
        elif before != after:
            found.append(f"{prefix}{name} was {before!r} and is now {after!r}")
    return found


def _migrated(identity: dict[str, Any], present: dict[str, Any], unsaid: dict[str, Any]) -> dict[str, Any]:
    """A stored run's identity, with what format 1 left unsaid."""
    if SOURCE in present:
        unsaid = unsaid | {SOURCE: present[SOURCE]}
    identity = unsaid | identity
    is_new_language_model = "context" in identity and "from_model" not in identity
    if not is_new_language_model or "recipe" in identity:
        return identity
    config = identity["config"]
    if identity.get("preset") == "paper":
        config = {"activation_function": "gelu_new"} | config
        if identity.get("tokenizer") == "openai-community/gpt2":
            config = {"vocab_size": 50_257} | config
    return identity | {"recipe": "paper", "config": config}


def require_vacant(folder: Path) -> None:
    """Refuse a folder that holds anything but what a killed start may leave."""
    if any(path.name not in (LOCK, ".DS_Store") and path.suffix != ".partial" for path in folder.iterdir()):
        raise InputError(f"{folder} already holds other files. Choose a new or empty folder.")


def _is_complete(checkpoint: Path) -> bool:
    """Trainer writes its state last, but a machine that loses power may still keep only a part of an earlier file."""
    try:
        read_json(checkpoint / "trainer_state.json")
    except (FileNotFoundError, ValueError):
        return False
    if any(map(damage, checkpoint.glob("*.safetensors"))):
        return False
    return all(map(zipfile.is_zipfile, [*checkpoint.glob("*.pt"), *checkpoint.glob("*.pth")]))


class RunFolder:
    """A folder that belongs to one run, known by its data and settings. It is finished once it has its results."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.scratch = self.path / ".scratch"  # prepared data and unfinished files, removed at the end
        self.keep_mark = self.path / ".keep-checkpoints"

    @contextmanager
    def claimed(self, identity: dict[str, Any], unsaid: dict[str, Any] | None = None) -> Iterator[None]:
        """Hold the folder against other commands. It must be new, empty, or that of the same run.

        `unsaid` stands in for fields that a stored identity lacks.
        """
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Choose a new or empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / IDENTITY).exists():
            require_vacant(self.path)
        try:
            lock = FileLock(self.path / LOCK, timeout=0).acquire()
        except Timeout as error:
            raise InputError(f"Another command is working in {self.path}.") from error
        with lock:
            self._adopt(json.loads(json.dumps(identity)), unsaid or {})
            try:
                yield
            except InputError:
                self._free_if_unused()
                raise

    def _free_if_unused(self) -> None:
        """A run that was refused before it had anything to resume leaves its folder to the next."""
        own = {IDENTITY, LOCK, self.scratch.name, self.keep_mark.name}
        if all(path.name in own for path in self.path.iterdir()):
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.keep_mark.unlink(missing_ok=True)
            (self.path / IDENTITY).unlink()

    def _adopt(self, identity: dict[str, Any], unsaid: dict[str, Any]) -> None:
        if not (self.path / IDENTITY).exists():
            write_json(self.path / IDENTITY, identity)
        stored = _migrated(read_json(self.path / IDENTITY), identity, unsaid)
        changes = differences(stored, identity)
        if changes:
            remedy = "Choose another folder"
            if stored.get("encoder") not in (None, identity.get("encoder")):
                remedy += f", or go on with {option('encoder', stored['encoder'])}"
            raise InputError(f"{self.path} holds another run: {'; '.join(changes[:5])}. {remedy}.")
        last = self.last_checkpoint()
        for checkpoint in self._checkpoints():
            if checkpoint == last:
                break
            shutil.rmtree(checkpoint)  # cut short while it was being saved

    def _checkpoints(self) -> list[Path]:
        found = [path for path in self.path.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: -int(path.name.split("-")[1]))

    def last_checkpoint(self) -> Path | None:
        """The newest complete checkpoint."""
        return next(filter(_is_complete, self._checkpoints()), None)

    def results(self) -> RunResults | None:
        if not (self.path / RESULTS).exists():
            return None
        if not (self.path / "config.json").exists() or not any(self.path.glob("model*.safetensors")):
            raise InputError(f"{self.path} holds a finished run whose model was deleted. Choose another folder.")
        return RunResults.from_flat(read_json(self.path / RESULTS))

    def publish(self, staged: Path, results: RunResults) -> None:
        """Move a saved model into the folder, with the config last so that it never loads in part."""
        for file in sorted(staged.iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(self.path / file.name)
        write_json(self.path / RESULTS, results.flat())

    def tidy(self) -> None:
        checkpoints = [] if self.keep_mark.exists() else self._checkpoints()
        for folder in (self.scratch, *self.path.glob(".push-*"), *checkpoints):
            shutil.rmtree(folder, ignore_errors=True)
