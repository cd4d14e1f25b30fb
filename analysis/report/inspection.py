"""The report of `cogformers inspect`."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from ...common.allocator import reusing_memory
from ...common.files import require_file
from ...common.loading import Name, load_config
from ...common.messages import log
from ...common.options import takes_keywords
from ...common.variants import Variant, as_variants
from ...configuration import TCAConfig
from ...errors import InputError, option
from ...tabular.texts import read_texts
from ..options import LANGUAGE_MODEL_OPTIONS, InspectOptions
from .language_models import add_language_models
from .page import Report, check_folder

SAMPLE = (
    "The keys that the old man had left on the table in the kitchen were gone by the morning, and nobody in the house "
    "could say who had taken them. His daughter, who had come home late and gone straight to bed, thought that she had "
    "heard the door. The horse raced past the barn fell."
)
TITLE = "Model inspection"
FILES = (  # beside the page, as tables or figures
    *("decay", "precision", "attention", "locality", "surprisal", "geometry", "pca", "method"),
    *("layers", "metrics", "reliability"),
)
MAX_TEXTS = 1000


@takes_keywords(InspectOptions)
@reusing_memory()
def inspect_models(
    models: Name | Variant | Sequence[Name | Variant], output: str | Path, *, options: InspectOptions
) -> Path:
    """Write `report.html`, with its tables and figures, for language models and classifiers. Return its path."""
    check_folder(Path(output), TITLE, FILES)
    texts = [SAMPLE]
    if options.text:
        texts = list(islice(read_texts(require_file(options.text), options), MAX_TEXTS))
    if not texts:
        raise InputError(f"{options.text} holds no text.")

    named = [models] if isinstance(models, str | Path | Variant) else list(dict.fromkeys(models))
    classifiers = []
    language_models = []
    for variant in as_variants(named):
        config = load_config(variant.source, options.trust_remote_code, variant.revision or options.revision)
        if config.model_type != TCAConfig.model_type:
            language_models.append(variant)
        elif variant.settings():
            raise InputError(f"{variant.source} is a classifier, and only a language model takes settings.")
        else:
            classifiers.append(variant.source)
    _refuse_idle_options(options, bool(language_models), bool(classifiers))
    log.info("Reading %s. It starts: %r.", options.text or "the built-in passage", " ".join(texts[0].split()[:8]))

    report = Report(TITLE)
    if language_models:
        add_language_models(report, language_models, texts, options)
    if classifiers:
        from .classifiers import add_classifiers  # slow to import

        add_classifiers(report, classifiers, texts, options)
    return report.save(Path(output), [options.text, options.prompts, options.data])


def _refuse_idle_options(options: InspectOptions, has_language_models: bool, has_classifiers: bool) -> None:
    options.check_formats([options.text, options.prompts, options.data])
    if not has_language_models:
        options.refuse([*LANGUAGE_MODEL_OPTIONS, "convention", "prompts"], "without a language model")
    if not has_classifiers:
        options.refuse(["data"], "without a classifier")
    if options.prompts is None:
        options.refuse(["label_value"], f"without {option('prompts')}")
    if options.data is None:
        options.refuse(["pair_column", "label_separator"], f"without {option('data')}")
    if options.prompts is None and options.data is None:
        options.refuse(["text_column", "label_column"], f"without {option('prompts')} or {option('data')}")
