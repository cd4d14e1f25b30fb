"""Pushing a model to the Hub. Only named kinds of file go, so training text, logs and local paths stay at home."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
from transformers.dynamic_module_utils import get_relative_import_files

from ...common.files import read_json, require_file
from ...common.loading import damage
from ...common.messages import log
from ...configuration import LimitedMemoryConfig, TCAConfig, WMGPT2Config
from ...errors import InputError
from .card import CARD, MARK, RECORD, is_as_written, model_card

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
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = getattr(response, "status_code", 0)
        cause = f"the Hub answered {status}" if status else (str(error) or type(error).__name__).splitlines()[0]
        if said := getattr(error, "server_message", None) or getattr(error.__cause__, "server_message", None):
            cause = f"{' '.join(str(said).split())!r}, and {cause}"
        remedy = _REMEDIES.get(status, "Check the name and the connection, or try later.")
        raise InputError(f"Cannot push to {repository}: {cause.rstrip('.')}. {remedy}{retry}") from error


def create_repository(repository: str, public: bool = False, token: str | None = None) -> str:
    """Make sure that a repository exists, and return its full name. An existing one keeps its visibility."""
    if not (token or get_token()):
        raise InputError(f"Pushing to {repository} needs a Hub token. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    with _explained(repository):
        name = api.create_repo(repository, private=not public, exist_ok=True).repo_id
        try:
            api.auth_check(name, write=True)  # `exist_ok` hides that a token may only read
        except HfHubHTTPError as error:
            if error.response.status_code != 404:  # as from a mirror that has no such check
                raise
        if not public and api.model_info(name).private is False:
            log.warning("%s already exists and is public, so anyone can read what is pushed.", name)
    return name


def _settings(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Save the model again.") from error


def _require_undamaged(path: Path) -> None:
    """A damaged file must not take the place of a good one on the Hub."""
    if path.name.endswith(".index.json"):
        for shard in set(_settings(path)["weight_map"].values()):
            require_file(path.with_name(shard))
    elif path.suffix == ".json":
        _settings(path)
    elif path.suffix == ".safetensors" and (problem := damage(path)):
        raise InputError(f"{path} is damaged ({problem}). Save the model again.")


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    def is_local(name: str) -> bool:
        return name.endswith(("name_or_path", "_file")) or name == "cache_dir"

    kept = {name: value for name, value in settings.items() if not is_local(name)}
    return kept | {"text_config": _without_paths(kept["text_config"])} if "text_config" in kept else kept


def _model_files(folder: Path) -> dict[str, Path | bytes]:
    """The files that make up the model in a folder, by their names in a repository."""
    config = _settings(folder / "config.json") if (folder / "config.json").is_file() else {}
    known = {kind.model_type: kind for kind in (WMGPT2Config, LimitedMemoryConfig, TCAConfig)}.get(
        config.get("model_type", "")
    )
    if known is None or not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise InputError(f"{folder} holds no saved cogformers model. If it has an adapter, merge that in first.")
    modules = {folder / f"{name.split('.')[0]}.py" for name in known.auto_classes.values()}
    try:
        code = modules.union(*(map(Path, get_relative_import_files(module)) for module in modules))
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} is missing. Load the model and save it again.") from error
    verbatim = [*code, *(path for pattern in (*_WEIGHTS, *_TOKENIZER) for path in folder.glob(pattern))]
    for path in verbatim:
        _require_undamaged(path)
    settings = {
        name: json.dumps(_without_paths(_settings(folder / name)), indent=2).encode()
        for name in _SETTINGS
        if (folder / name).is_file()
    }
    return {**{path.name: path for path in verbatim}, **settings}


def upload(
    folder: Path,
    repository: str,
    record: dict[str, Any],
    message: str,
    token: str | None = None,
    revision: str | None = None,
) -> str:
    """Commit a folder's model with a card, in one commit. A README that the user wrote serves as the card."""
    files = _model_files(folder)
    readme = folder / CARD
    users_own = readme.is_file() and MARK.encode() not in readme.read_bytes()
    with _explained(repository, " The model is safe on disk: `cogformers push` tries again."):
        api = HfApi(token=token)
        if revision and revision != "main" and not revision.startswith("refs/"):
            api.create_branch(repository, branch=revision, exist_ok=True)
        if users_own:
            files[CARD] = readme
        elif _card_was_edited(api, repository, revision):
            log.warning("The card of %s is kept, since it may hold edits. Its metrics are not updated.", repository)
        else:
            files[CARD] = model_card(read_json(folder / "config.json"), record, repository).encode()
        operations = [CommitOperationAdd(name, content) for name, content in sorted(files.items())]
        api.create_commit(repository, operations, commit_message=message, revision=revision)
        return f"{api.endpoint}/{repository}"


def _card_was_edited(api: HfApi, repository: str, revision: str | None) -> bool:
    with TemporaryDirectory() as folder:
        try:
            card = Path(api.hf_hub_download(repository, CARD, revision=revision, local_dir=folder)).read_text("utf-8")
        except RemoteEntryNotFoundError:
            return False
    return bool(card.strip()) and not is_as_written(card)


def push(folder: str | Path, repository: str, public: bool = False, revision: str | None = None) -> str:
    """Push a saved model with its code, tokenizer and card, and return its address. A new repository is private."""
    folder = Path(folder)
    _model_files(folder)  # before anything is created
    record = _settings(folder / RECORD) if (folder / RECORD).is_file() else {}
    return upload(folder, create_repository(repository, public), record, "Upload model", revision=revision)
