"""One data set of a study, read once for all its runs, and how each of those runs is done."""

from itertools import combinations
from pathlib import Path
from typing import Any

from transformers import AutoModel

from ...common.files import read_json
from ...common.loading import load_config, load_model
from ...common.options import keyword_of
from ...common.variants import Variant
from ...errors import InputError
from ...memory import abilities
from ..classifier import recipe as classifier_recipe
from ..classifier import training as classifier_training
from ..classifier.conditions import CALIBRATED_BY
from ..classifier.data import LabelledData
from ..classifier.options import ClassifierOptions
from ..lm import recipe as lm_recipe
from ..lm import training as lm_training
from ..lm.data import LMData
from ..lm.learned import failure
from ..lm.options import LMOptions
from ..recipe import Recipe, settings_identity
from ..results import Metrics
from ..run_folder import SOURCE
from .analyses import analysis_metrics, read_analyses
from .file import CONTROL, Run, Study, cache_folder, located
from .settings import skipping_idle

_TIMING = ("runtime", "per_second", "preparation_time")


class StudyData:
    """
    Args:
        base: the folder that the study's paths start at.
        is_format_1: whether cogformers 0.1.0 began the study. It locked options that do not apply, pruned no
            tokenizer and kept no encoder intact, and new runs must pair with its runs.

    Attributes:
        identity: what the manifest locks.
        idle: the options that were left out, since they do not apply to this data set.
    """

    def __init__(self, study: Study, name: str, base: Path, trust_remote_code: bool, is_format_1: bool) -> None:
        self.study = study
        self.name = name
        shared = {keyword_of(key): value for key, value in study.settings.items()}
        own = {keyword_of(key): value for key, value in study.datasets[name].items()}
        written = shared | own
        settings: dict[str, Any] = located(written, base) | {"trust_remote_code": trust_remote_code}
        self._splits = {split: settings.pop(split, None) for split in ("data", "validation", "test")}
        given = (LMOptions if study.task == "lm" else ClassifierOptions).parse(settings)

        options = given.replace(min_rows=1) if is_format_1 else given
        if is_format_1 and isinstance(options, ClassifierOptions) and options.encoder is None:
            first = options.replace(condition=next(iter(study.variants())))
            options = options.replace(encoder=classifier_recipe.format_1_encoder(first))
        excused = {*written, "min_rows", "encoder"} if is_format_1 else shared.keys() - own.keys()
        applied = skipping_idle(options, excused, self._open)
        self.options = applied.options
        self.data = applied.result
        self.idle = applied.idle
        self.analyses = read_analyses(study, base, is_format_1)
        self.identity: dict[str, Any] = {
            "records": self.data.identity,
            "settings": _locked_settings(given, written),
            "reading_times": {},
        }
        for entry in self.analyses:
            self.identity.setdefault(entry.kind, {})[entry.name] = entry.identity
        recipe: Recipe = self.data.recipe
        if recipe.start is not None:
            self.identity[SOURCE] = recipe.start.fingerprint()

    def tokenise(self, study_folder: Path) -> None:
        """Once, before the runs share the result."""
        if isinstance(self.data, LMData):
            self.data.prepare(cache_folder(study_folder, self.name))
        else:
            self.data.tokenized  # noqa: B018

    def train(self, run: Run, study_folder: Path) -> dict[str, Any]:
        """Do a run, and return what the study keeps of it."""
        options = self.options.replace(seed=run.seed, **self.study.variants()[run.condition])
        if isinstance(self.data, LMData):
            return self._train_lm(self.data, options, run, study_folder)
        return _train_classifier(self.data, options, run, study_folder)

    def _open(self, options: Any) -> LMData | LabelledData:
        splits = self._splits
        if self.study.task == "lm":
            if splits["test"] is not None:
                raise InputError("A study of task lm scores `validation`, and has no `test`.")
            self._check_lm_conditions(options)
            return LMData(splits["data"], splits["validation"] or (), lm_recipe.resolve(options))
        recipe = classifier_recipe.resolve(options)
        self._check_conditions(options)
        return LabelledData(splits["data"], splits["validation"], splits["test"], recipe)

    def _check_lm_conditions(self, options: Any) -> None:
        """Before any run: each must have the memory that its name says, and the noisy ones the same kind of noise."""
        recipes = {name: lm_recipe.resolve(options.replace(**own)) for name, own in self.study.variants().items()}
        for name in recipes.keys() - self.study.lm_conditions().keys():
            if recipes[name].memory != ("none" if name == CONTROL else "noisy"):
                raise InputError(
                    f"The condition {name} would have the start's {recipes[name].memory} memory. Name each condition "
                    "with its `memory`, without `penalties` and with `control: false`."
                )
        noisy = [recipe for recipe in recipes.values() if recipe.memory == "noisy"]
        from_gpt2 = any(recipe.start and recipe.start.config.model_type == "gpt2" for recipe in noisy)
        if from_gpt2 and len({recipe.limit is None for recipe in noisy}) > 1:
            raise InputError(
                "From GPT-2, a penalty alone gives the paper's noise, and a named memory the noise for pretrained "
                "models. Give every noisy condition `memory: noisy`, and leave out `penalties`."
            )

    def _check_conditions(self, options: ClassifierOptions) -> None:
        """Conditions must differ, and only in what their names say."""
        recipes = {name: classifier_recipe.resolve(options.replace(condition=name)) for name in self.study.variants()}
        for one, other in combinations(recipes, 2):
            if recipes[one].model_fields == recipes[other].model_fields:
                raise InputError(
                    f"With this `config`, the conditions {one} and {other} are one model. Leave it to them."
                )

    def _train_lm(self, data: LMData, options: Any, run: Run, study_folder: Path) -> dict[str, Any]:
        condition = self.study.lm_conditions().get(run.condition)
        has_no_decay = options.noise is False if condition is None else condition.variant.memory not in (None, "noisy")
        if has_no_decay:  # The shared setting is for the other conditions.
            options = options.replace(decay_learning_rate=None)
        saved = run.folder(study_folder)
        results = lm_training.fit(data, saved, lm_recipe.resolve(options), cache_folder(study_folder, run.dataset))
        metrics: dict[str, Any] = _without_timing(results.validation)
        kept: dict[str, Any] = {"split": "validation", "metrics": metrics, "warning": failure(results.validation)}
        if abilities(load_config(saved)).is_trainable:
            kept["decay"] = load_model(AutoModel, saved).decay_rates().tolist()
        else:
            metrics |= {name: None for name in metrics if name.startswith(("decay_", "precision_"))}
        scored = Variant(saved) if condition is None else condition.scored(saved)
        metrics |= analysis_metrics(self.analyses, scored)
        return kept


def _train_classifier(data: LabelledData, options: Any, run: Run, study_folder: Path) -> dict[str, Any]:
    budgets = None
    if run.condition in CALIBRATED_BY:
        adaptive = run._replace(condition=CALIBRATED_BY[run.condition])
        budgets = read_json(adaptive.result_file(study_folder)).get("budgets")
        if budgets is None:
            raise InputError(f"The adaptive model that calibrates it, {adaptive.condition}, failed.")
    saved = run.folder(study_folder)
    results = classifier_training.fit(data, saved, classifier_recipe.resolve(options), budgets)
    kept: dict[str, Any] = {
        "split": "test" if results.test else "validation",
        "metrics": results.test or results.validation,
    }
    if run.condition in CALIBRATED_BY.values():
        kept["budgets"] = classifier_training.budgets_of(saved, data)
    return kept


def _without_timing(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if not name.endswith(_TIMING)}


def _locked_settings(given: LMOptions | ClassifierOptions, written: dict[str, Any]) -> dict[str, Any]:
    """With paths as the file has them, so that the study can be moved."""
    locked = settings_identity(given) | {name: written.get(name) for name in ("from_model", "tokenizer")}
    del locked["seed"]
    if locked.get("validation_share") == classifier_recipe.VALIDATION_SHARE:
        del locked["validation_share"]
    if "min_rows" in given.chosen():
        locked["min_rows"] = given.min_rows
    return locked
