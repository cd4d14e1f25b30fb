"""Pushing a model to the Hub. Only named kinds of file go, so training text, logs and local paths stay at home."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from transformers.dynamic_module_utils import get_relative_import_files

from ..configuration import TCAConfig, WMGPT2Config
from ..errors import InputError
from ..files import read_json
from .card import CARD, MARK, RECORD, model_card

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_TOKENIZER = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja")
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
_REMEDIES = {
    401: "Log in again with `hf auth login`.",
    403: "Use a token that may write to this repository.",
    429: "Wait a few minutes.",
}


@contextmanager
def _explained(repository: str, retry: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, differs between versions of huggingface_hub
        status = getattr(
            getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", 0
        )
        cause = f"the Hub answered {status}" if status else (str(error) or type(error).__name__).splitlines()[0]
        remedy = _REMEDIES.get(status, "Check the name and the connection, or try later.")
        raise InputError(f"Cannot push to {repository}: {cause.rstrip('.')}. {remedy}{retry}") from error


def create_repository(repository: str, public: bool = False, token: str | None = None) -> str:
    """Make sure that a repository exists, and return its full name. An existing one keeps its visibility."""
    if not (token or get_token()):
        raise InputError(f"Pushing to {repository} needs a Hub token. Run `hf auth login`, or set HF_TOKEN.")
    with _explained(repository):
        return HfApi(token=token).create_repo(repository, private=not public, exist_ok=True).repo_id


def _without_paths(path: Path) -> bytes:
    settings = read_json(path)
    local = [name for name in settings if name.endswith(("name_or_path", "_file")) or name == "cache_dir"]
    return json.dumps({name: value for name, value in settings.items() if name not in local}, indent=2).encode()


def _model_files(folder: Path) -> dict[str, Path | bytes]:
    """The files that make up the model in a folder, by their names in a repository."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    known = {kind.model_type: kind for kind in (WMGPT2Config, TCAConfig)}.get(config.get("model_type", ""))
    if known is None or not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise InputError(f"{folder} holds no saved cogformers model. If it has an adapter, merge that in first.")
    modules = {folder / f"{name.split('.')[0]}.py" for name in known.auto_classes.values()}
    try:
        code = modules.union(*(map(Path, get_relative_import_files(module)) for module in modules))
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} is missing. Load the model and save it again.") from error
    whole = [*code, *(path for pattern in (*_WEIGHTS, *_TOKENIZER) for path in folder.glob(pattern))]
    settings = {name: _without_paths(folder / name) for name in _SETTINGS if (folder / name).is_file()}
    return {**{path.name: path for path in whole}, **settings}


def upload(
    folder: Path,
    repository: str,
    record: dict[str, Any],
    message: str,
    token: str | None = None,
    revision: str | None = None,
) -> str:
    """Commit a folder's model with a card, in one commit. A README that the user wrote serves as the card."""
    files, readme = _model_files(folder), folder / CARD
    users_own = readme.is_file() and MARK.encode() not in readme.read_bytes()
    files[CARD] = readme if users_own else model_card(read_json(folder / "config.json"), record, repository).encode()
    operations = [CommitOperationAdd(name, content) for name, content in sorted(files.items())]
    with _explained(repository, f" The model is safe in {folder}: `cogformers push` tries again."):
        api = HfApi(token=token)
        api.create_commit(repository, operations, commit_message=message, revision=revision)
        return f"{api.endpoint}/{repository}"


def push(folder: str | Path, repository: str, public: bool = False, revision: str | None = None) -> str:
    """Push a saved model with its code, tokenizer and card, and return its address. A new repository is private."""
    folder = Path(folder)
    _model_files(folder)  # before anything is created
    record = read_json(folder / RECORD) if (folder / RECORD).is_file() else {}
    return upload(folder, create_repository(repository, public), record, "Upload model", revision=revision)
