"""From the models that a user names, with their settings, to scorers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import AutoModelForCausalLM

from ...common.limiting import Limiter, describe_memory
from ...common.loading import Name, Tokenizer, hub_commit, load_base_config, model_and_tokenizer
from ...common.messages import log
from ...common.variants import Variant
from ...memory import memory_kind
from ..options import ScoringOptions
from .model_traits import require_trained_noise, window_size
from .reduction import Extras
from .scorer import Scorer


def scorers(
    variants: Sequence[Variant],
    tokenizer: Name | Tokenizer | None,
    options: ScoringOptions,
    extras: Extras | None = None,
) -> Iterator[tuple[Variant, Scorer]]:
    """A scorer for each variant. Those of one model come together, so that it is loaded once and is alone in memory."""
    window = _shared_window(variants, options)
    by_model: dict[Any, list[Variant]] = defaultdict(list)
    for variant in variants:
        by_model[id(variant.model) if variant.is_loaded else variant.source, variant.revision].append(variant)

    for group in by_model.values():
        first = group[0]
        loading = _loading_options(first, options)
        model, own_tokenizer = model_and_tokenizer(AutoModelForCausalLM, first.model, tokenizer, loading)
        commit = None if first.is_loaded else hub_commit(first.source, loading.revision)
        limiter = Limiter(model, own_tokenizer)
        for variant in group:
            context_words = options.context_words if variant.context_words is None else variant.context_words
            own = options.replace(revision=commit, window=variant.window or window, context_words=context_words)
            yield variant, _scorer(variant, model, limiter, own, extras)
        del model, limiter


def _scorer(variant: Variant, model: Any, limiter: Limiter, options: ScoringOptions, extras: Extras | None) -> Scorer:
    described: dict[str, Any] = {"model": variant.name}
    if variant.label and variant.settings().keys() - {"label"}:
        described["source"] = variant.source
    window = window_size(model.config, options)
    had_limit = memory_kind(model.config) != "none"
    if variant.memory_settings() and (had_limit or variant.memory != "none"):
        # A new kind of memory was never trained, so the window takes the place of its training context.
        is_new = variant.memory not in (None, memory_kind(model.config))
        fields = {"training_context": max(window, 2)} if is_new else {}
        model = limiter.limited(variant, **fields)
    if had_limit or variant.memory_settings():
        described["memory"] = describe_memory(model)
    return Scorer(model, limiter.tokenizer, options, extras, variant.temperature, described, window)


def _loading_options(variant: Variant, options: ScoringOptions) -> ScoringOptions:
    return options.replace(revision=variant.revision or options.revision)


def _shared_window(variants: Sequence[Variant], options: ScoringOptions) -> int | None:
    """One window for all that name none, since a window changes surprisal by itself. Any fault shows before scoring."""
    windows = []
    for variant in variants:
        loading = _loading_options(variant, options)
        config = variant.model.config if variant.is_loaded else load_base_config(variant.source, loading)
        variant.check_keys(variant.memory or memory_kind(config))
        own = options.replace(window=variant.window or options.window)
        window = window_size(config, own)
        if not variant.memory_settings():  # Whether another memory is noisy is known only once it is made.
            require_trained_noise(config, window, own)
        if variant.window is None:
            windows.append(window)
    return min(windows, default=None)


def say_method(scorer: Scorer, method: dict[str, object]) -> None:
    shown = ", ".join(f"{name} {value}" for name, value in method.items() if value is not None)
    log.info("Scoring on %s: %s.", scorer.device, shown)
