"""From the models that a user names to their scorers."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from transformers import AutoModelForCausalLM

from ...common.loading import Model, Name, Tokenizer, hub_commit, load_base_config, model_and_tokenizer
from ...common.messages import log
from ..options import ScoringOptions
from .model_traits import window_size
from .scorer import Scorer

AnyScoringOptions = TypeVar("AnyScoringOptions", bound=ScoringOptions)


def load_scorer(
    model: Name | Model, tokenizer: Name | Tokenizer | None, options: ScoringOptions, entropy: bool = False
) -> Scorer:
    loaded, tokenizer = model_and_tokenizer(AutoModelForCausalLM, model, tokenizer, options)
    if isinstance(model, str | Path):
        options = options.replace(revision=hub_commit(model, options.revision))
    return Scorer(loaded, tokenizer, options, entropy)


def say_method(scorer: Scorer, method: dict[str, object]) -> None:
    shown = ", ".join(f"{name} {value}" for name, value in method.items() if value is not None)
    log.info("Scoring on %s: %s.", scorer.device, shown)


def with_one_window(models: Iterable[Name | Model], options: AnyScoringOptions) -> AnyScoringOptions:
    """Options under which all the models read the same window, since a window changes surprisal by itself."""
    configs = (load_base_config(model, options) if isinstance(model, str | Path) else model.config for model in models)
    return options.replace(window=min(window_size(config, options) for config in configs))
