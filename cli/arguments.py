"""Command-line options, made from the fields of an `Options` class."""

import argparse
import inspect
import json
import re
from typing import Any

import msgspec.inspect as kinds

from ..common.options import Options
from ..errors import InputError, flag

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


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
    keyword = name.replace("-", "_")
    as_json = _PYTHON_CONSTANTS.get(value, re.sub(r"^\.", "0.", value))
    try:
        return keyword, json.loads(as_json)
    except ValueError:
        return keyword, value


def add_options(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    """Add a group of options for the class and for each class that it builds on, the most particular first."""
    info: Any = kinds.type_info(options)
    fields = {field.name: field for field in info.fields}
    for owner in options.__mro__:
        own = [fields.pop(name) for name in inspect.get_annotations(owner) if name in fields]
        group = parser if owner is options or not own else parser.add_argument_group((owner.__doc__ or "").rstrip("."))
        for field in own:
            group.add_argument(flag(field.name), dest=field.name, default=None, **_form(field))


def _form(field: Any) -> dict[str, Any]:
    """The keywords of `add_argument` for a field."""
    text = field.type.extra_json_schema["description"]
    kind = field.type.type
    if isinstance(kind, kinds.UnionType):  # with None
        kind = kind.types[0]
    if isinstance(kind, kinds.BoolType):
        if field.default is False:
            return {"action": "store_true", "help": text}
        return {"action": argparse.BooleanOptionalAction, "help": f"{text} On by default." if field.default else text}
    if isinstance(kind, kinds.DictType):
        return {"action": "append", "type": _name_and_value, "metavar": "NAME=VALUE", "help": text}
    if isinstance(kind, kinds.ListType) and isinstance(kind.item_type, kinds.TupleType):
        names = tuple("ABCD"[: len(kind.item_type.item_types)])
        return {"action": "append", "nargs": len(names), "metavar": names, "help": f"{text} Repeatable."}
    if isinstance(kind, kinds.ListType):
        return {"action": "append", "metavar": "NAME", "help": text.removesuffix(" Repeatable.") + " Repeatable."}
    if field.default is not None:
        text += f" The default is {field.default}."
    if isinstance(kind, kinds.LiteralType):
        return {"choices": kind.values, "help": text}
    return {"metavar": {kinds.IntType: "N", kinds.FloatType: "X"}.get(type(kind), "NAME"), "help": text}


def _as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for name, value in pairs:
        if name in values:
            raise InputError(f"{name} takes one value, and is given twice.")
        values[name] = value
    return values


def given_options(args: argparse.Namespace, kind: type[Options]) -> Options:
    values = {name: getattr(args, name) for name in kind.__struct_fields__}
    for name, value in values.items():
        if isinstance(value, list) and isinstance(value[0], tuple):
            values[name] = _as_dict(value)
    return kind.parse(values)
