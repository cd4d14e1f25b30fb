"""Command-line options, made from the fields of an `Options` class."""

import argparse
import inspect
import json
import re
from contextlib import suppress
from typing import Any

import msgspec.inspect as kinds

from ..common.options import FLAGS, Options
from ..errors import InputError


class StoreOnce(argparse.Action):
    """The action of an option that takes one value. argparse would keep the last of several."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        given = vars(namespace).setdefault("given", set())
        if self.dest in given:
            raise InputError(f"{option_string} takes one value, and is given twice.")
        given.add(self.dest)
        setattr(namespace, self.dest, values)


class ShowVersion(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        from importlib.metadata import version  # slow to import

        print("cogformers", version("cogformers"))
        parser.exit()


def _name_and_value(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is read as JSON if it can be."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    parsed: Any = value
    with suppress(ValueError):
        parsed = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, re.sub(r"^\.", "0.", value)))
    return name.replace("-", "_"), parsed


def add_options(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    """Add a group of options for the class and for each class that it builds on, the most particular first."""
    info: Any = kinds.type_info(options)
    fields = {field.name: field for field in info.fields}
    for owner in options.__mro__:
        own = [fields[name] for name in inspect.get_annotations(owner) if name in fields]
        group = parser if owner is options or not own else parser.add_argument_group((owner.__doc__ or "").rstrip("."))
        for field in own:
            flag = f"--{FLAGS.get(field.name, field.name).replace('_', '-')}"
            group.add_argument(flag, dest=field.name, default=None, **_form(field))


def _form(field: Any) -> dict[str, Any]:
    text, kind = field.type.extra_json_schema["description"], field.type.type
    kind = kind.types[0] if isinstance(kind, kinds.UnionType) else kind
    if isinstance(kind, kinds.BoolType):
        action = "store_true" if field.default is False else argparse.BooleanOptionalAction
        return {"action": action, "help": text + " On by default." * (field.default is True)}
    if isinstance(kind, kinds.DictType):
        return {"action": "append", "type": _name_and_value, "metavar": "NAME=VALUE", "help": text}
    if isinstance(kind, kinds.ListType):
        return {"action": "append", "metavar": "NAME", "help": text.removesuffix(" Repeatable.") + " Repeatable."}
    text += f" The default is {field.default}." * (field.default is not None)
    if isinstance(kind, kinds.LiteralType):
        return {"choices": kind.values, "help": text}
    return {"metavar": {kinds.IntType: "N", kinds.FloatType: "X"}.get(type(kind), "NAME"), "help": text}


def _as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{twice[0]} takes one value, and is given twice.")
    return dict(pairs)


def given_options(args: argparse.Namespace, options: type[Options]) -> dict[str, Any]:
    """The options that the user gave, checked, as keywords for the command's Python function."""
    values = {name: value for name in options.__struct_fields__ if (value := getattr(args, name)) is not None}
    pairs = {
        name: _as_dict(value)
        for name, value in values.items()
        if isinstance(value, list) and isinstance(value[0], tuple)
    }
    checked = options.parse(values | pairs)
    return {name: getattr(checked, name) for name in values}
