"""Settings that a study shares among its data sets, although some apply only to a few."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from ...common.options import Options
from ...errors import IdleOption

AnyOptions = TypeVar("AnyOptions", bound=Options)
Result = TypeVar("Result")


@dataclass
class Applied(Generic[AnyOptions, Result]):
    options: AnyOptions  # without those that did not apply
    result: Result
    idle: dict[str, IdleOption]  # by keyword


def skipping_idle(
    options: AnyOptions, excused: Collection[str], use: Callable[[AnyOptions], Result]
) -> Applied[AnyOptions, Result]:
    """Use options, and leave out each excused one that turns out not to apply."""
    idle: dict[str, IdleOption] = {}
    while True:
        try:
            return Applied(options, use(options), idle)
        except IdleOption as error:
            if error.keyword not in excused or error.keyword in idle:
                raise
            idle[error.keyword] = error
            options = options.replace(**{error.keyword: getattr(type(options)(), error.keyword)})
