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
from safetensors import SafetensorError, safe_open

from ..common.files import read_json, write_json
from ..errors import InputError

IDENTITY, RESULTS, LOCK = "run.json", "all_results.json", ".lock"
SOURCE = "from_fingerprint"  # In an identity, that of the model to start from. Format 1 has none.


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """What changed between two nested descriptions, in words."""
    found = []
    for name in dict.fromkeys([*old, *new]):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            found += differences(before, after, f"{prefix}{name}.")
        elif before != after:
            found.append(f"{prefix}{name} was {before!r} and is now {after!r}")
    return found


def _migrated(identity: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """A stored run's identity, with what format 1 left unsaid."""
    identity = {name: present[name] for name in (SOURCE, "min_rows") if name in present} | identity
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


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last, but a machine that loses power may still keep only a part of an earlier file."""
    try:
        read_json(checkpoint / "trainer_state.json")
        for weights in checkpoint.glob("*.safetensors"):
            with safe_open(weights, "numpy"):
                pass
    except (FileNotFoundError, ValueError, SafetensorError):
        return False
    return all(map(zipfile.is_zipfile, [*checkpoint.glob("*.pt"), *checkpoint.glob("*.pth")]))


class RunFolder:
    """A folder that belongs to one run, known by its data and settings. It is finished once it has its results."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.scratch = self.path / ".scratch"  # prepared data and unfinished files, removed at the end
        self.keep_mark = self.path / ".keep-checkpoints"

    @contextmanager
    def claimed(self, identity: dict[str, Any]) -> Iterator[None]:
        """Hold the folder against other commands. It must be new, empty, or that of the same run."""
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
            self._adopt(json.loads(json.dumps(identity)))
            try:
                yield
            except InputError:
                if {path.name for path in self.path.iterdir()} <= {
                    IDENTITY,
                    LOCK,
                    self.scratch.name,
                    self.keep_mark.name,
                }:
                    shutil.rmtree(self.scratch, ignore_errors=True)  # there is nothing to resume, so free the folder
                    self.keep_mark.unlink(missing_ok=True)
                    (self.path / IDENTITY).unlink()
                raise

    def _adopt(self, identity: dict[str, Any]) -> None:
        if not (self.path / IDENTITY).exists():
            write_json(self.path / IDENTITY, identity)
        elif changes := differences(_migrated(read_json(self.path / IDENTITY), identity), identity):
            raise InputError(f"{self.path} holds another run: {'; '.join(changes[:5])}. Choose another folder.")
        last = self.last_checkpoint()
        for checkpoint in self._checkpoints():
            if checkpoint == last:
                break
            shutil.rmtree(checkpoint)  # cut short while it was being saved

    def _checkpoints(self) -> list[Path]:
        found = [path for path in self.path.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: -int(path.name.split("-")[1]))

    def last_checkpoint(self) -> Path | None:
        """The newest whole checkpoint."""
        return next(filter(_is_whole, self._checkpoints()), None)

    def results(self) -> dict[str, float] | None:
        if not (self.path / RESULTS).exists():
            return None
        if not (self.path / "config.json").exists() or not any(self.path.glob("model*.safetensors")):
            raise InputError(f"{self.path} holds a finished run whose model was deleted. Choose another folder.")
        return read_json(self.path / RESULTS)

    def publish(self, staged: Path, results: dict[str, float]) -> None:
        """Move a saved model into the folder, with the config last so that it never loads in part."""
        for file in sorted(staged.iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(self.path / file.name)
        write_json(self.path / RESULTS, results)

    def tidy(self) -> None:
        for folder in [
            self.scratch,
            *self.path.glob(".push-*"),
            *([] if self.keep_mark.exists() else self._checkpoints()),
        ]:
            shutil.rmtree(folder, ignore_errors=True)
