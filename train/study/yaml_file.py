"""Reading a study's YAML, which may come from someone else."""

import re
from pathlib import Path
from typing import Any

import yaml

from ...common.files import open_text, require_file
from ...errors import InputError

MAX_SIZE = 1_000_000  # characters
MAX_DEPTH = 20
MAX_VALUES = 100_000


class _StudyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [str(key.value) for key, _ in node.value]
        if len(set(names)) < len(names):  # YAML would keep the last one silently
            raise InputError(f"The mapping at line {node.start_mark.line + 1} of the study has a name twice.")
        return super().construct_mapping(node, deep)


# YAML 1.1 would read 1e-2 as text.
_StudyLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+[eE][-+]?\d+$"), "-+.0123456789")


def _check_size(text: str) -> None:
    """Refuse a file that would take long to build, counting each alias as all that it stands for."""
    if len(text) > MAX_SIZE:
        raise InputError(f"The study file is larger than the limit of {MAX_SIZE:,} characters.")
    values = 0
    sizes: dict[str | None, int] = {}  # by anchor
    enclosing: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # until it ends, so that it cannot hold itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = enclosing.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 0)
        if len(enclosing) > MAX_DEPTH or values > MAX_VALUES:
            raise InputError(f"The study file is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values.")


def read_yaml(path: str | Path) -> Any:
    with open_text(require_file(path)) as file:
        text = file.read(MAX_SIZE + 1)
    try:
        _check_size(text)
        return yaml.load(text, _StudyLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
