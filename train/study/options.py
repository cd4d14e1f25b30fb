"""The options of `study`. What a study runs is in its file."""

from typing import Annotated

from ...common.options import Count, Options, doc


class StudyOptions(Options, kw_only=True, frozen=True):
    """How a study runs."""

    workers: Annotated[Count | None, doc("Runs side by side. The default fills the cores, or is 1 on a GPU.")] = None
    threads: Annotated[Count | None, doc("Threads of a run. The default is 1 for classifiers, all for lm.")] = None
    keep_weights: Annotated[bool, doc("Keep every run's model.")] = False
    trust_remote_code: Annotated[bool, doc("Run code that comes with a model or tokenizer.")] = False
