"""Declaring the options of a command once, for Python, the command line and study files alike."""

import codecs
import inspect
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, get_args

import msgspec
from msgspec import Meta

from ..errors import RENAMED_FLAGS, IdleOption, InputError, option
from .files import suffix

Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NotNegative = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Result = TypeVar("Result")

_KEYWORD_OF_FLAG = {flag: keyword for keyword, flag in RENAMED_FLAGS.items()}


def keyword_of(name: object) -> str:
    """The keyword for an option as Python, the command line or a study file spells it."""
    return _KEYWORD_OF_FLAG.get(str(name), str(name).replace("-", "_"))


def doc(text: str) -> Meta:
    return Meta(description=text)


def suggestion(name: str, known: Iterable[object]) -> str:
    close = get_close_matches(name, [str(other) for other in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


class Options(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """Each field is a keyword of a Python function and, with dashes, an option of its command."""

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Check values as a user gave them. None means the default, and a lone value is a list of one."""
        fields = {field.name: field for field in msgspec.structs.fields(cls)}
        given = {keyword_of(name): _plain(value) for name, value in values.items() if value is not None}
        for name, value in given.items():
            if name not in fields:
                raise InputError(f"There is no option {name!r}.{suggestion(name, fields)}")
            if fields[name].default_factory is list and not isinstance(value, list | tuple | dict):
                given[name] = [value]
        try:
            return msgspec.convert(given, cls, strict=False)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at `$.")
            name = re.split(r"\W", place)[0]
            raise InputError(f"{name} cannot be {given[name]!r}. {problem}." if name else problem) from error

    def to_dict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def chosen(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        defaults = type(self)().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}

    def refuse(self, keywords: Iterable[str], reason: str) -> None:
        """Refuse any of these options that was given, since it would be ignored."""
        chosen = self.chosen()
        for keyword in keywords:
            if keyword in chosen:
                shown = option(keyword, False) if chosen[keyword] is False else option(keyword)
                error = IdleOption(f"{shown} does not apply {reason}.")
                error.keyword = keyword
                raise error


def _plain(value: Any) -> Any:
    """Paths as strings, and NumPy's numbers as Python's."""
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


class _Keyword(NamedTuple):
    parameter: inspect.Parameter
    description: str


def _keywords(kind: type[Options]) -> list[_Keyword]:
    """A class's fields, its own before those that it inherits."""
    defaults = kind().to_dict()
    found = []
    for owner in kind.__mro__:
        for name, annotation in inspect.get_annotations(owner).items():
            if name in defaults:
                parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults.pop(name))
                found.append(_Keyword(parameter, get_args(annotation)[-1].description))
    return found


def takes_keywords(kind: type[Options]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Give a function the fields of `kind` as keywords, which `help()` shows. It gets them parsed, as `options`."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        signature = inspect.signature(function)
        own = {name: parameter for name, parameter in signature.parameters.items() if name != "options"}

        @wraps(function)
        def with_keywords(*arguments: Any, **keywords: Any) -> Result:
            if isinstance(keywords.get("options"), kind):  # from a caller that has parsed them already
                return function(*arguments, **keywords)
            named = {name: keywords.pop(name) for name in own if name in keywords}
            return function(*arguments, **named, options=kind.parse(keywords))

        keywords = _keywords(kind)
        shown = signature.replace(parameters=[*own.values(), *(keyword.parameter for keyword in keywords)])
        lines = [f"    {keyword.parameter.name}: {keyword.description}" for keyword in keywords]
        with_keywords.__signature__ = shown  # type: ignore[attr-defined]
        with_keywords.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])
        return with_keywords

    return decorate


class InputOptions(Options, kw_only=True, frozen=True):
    """Reading files and loading models."""

    encoding: Annotated[str | None, doc("Encoding of text files, if not UTF-8.")] = None
    quoting: Annotated[
        Literal["csv", "none"] | None, doc("Whether quotation marks enclose a table's cells, where that is ambiguous.")
    ] = None
    sheet: Annotated[str | None, doc("Sheet of an xlsx file, if several hold a table.")] = None
    trust_remote_code: Annotated[bool, doc("Run code that comes with a model or tokenizer.")] = False

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise InputError(f"There is no encoding {self.encoding!r}.") from error

    def check_formats(self, sources: Iterable[object]) -> None:
        """Refuse the options for a kind of file that is not among all of a command's inputs."""
        formats = {suffix(Path(source)) for source in sources if isinstance(source, str | Path)}
        if ".xlsx" not in formats:
            self.refuse(["sheet"], "without an xlsx file")
        if formats <= {".xlsx", ".parquet"}:
            self.refuse(["encoding", "quoting"], "without a text file")


class LoadingOptions(InputOptions, kw_only=True, frozen=True):
    """Models that are given by name."""

    revision: Annotated[str | None, doc("Branch, tag or commit of a model on the Hub.")] = None
    device: Annotated[str | None, doc("Such as cpu, cuda:1 or mps. The default is the accelerator, if any.")] = None
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], doc("Type of the weights. Half precision changes the results.")
    ] = "float32"
