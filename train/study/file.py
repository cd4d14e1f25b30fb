"""A study file: what it may say, and the runs and contrasts that it stands for."""

from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Meta

from ...common.files import read_json
from ...common.options import NotNegative, Options, Seed, keyword_of, suggestion
from ...common.variants import SCORING_KEYS, Variant, as_variants, refuse_repeats
from ...errors import InputError
from ..classifier.conditions import CALIBRATED_BY, CONDITIONS
from .lm_condition import LMCondition
from .yaml_file import read_yaml

MAX_RUNS = 100_000
CACHE = ".cache"
CONTROL = "no-noise"
PATHS = ("data", "validation", "test", "from_model", "tokenizer", "stimuli")

_BASES = ("sa", "tca", "tca-rms")
DEFAULT_CONTRASTS = {
    "primary": [
        *(("tca", "sa"), ("tca-rms", "tca"), ("tca-rms", "sa")),
        *((f"{base}-clt", base) for base in _BASES),
        ("tca-rms-clt", "tca-rms-fixed"),
    ],
    "ablation": [(f"{base}-clte", control) for base in _BASES for control in (base, f"{base}-clt")],
    "controls": [
        ("sa-rms", "sa"),
        *((name, "tca-rms") for name in ("tca-layernorm", "tca-rms-qk", "tca-rms-v")),
        ("tca-rms-clt-detached", "tca-rms-clt"),
    ],
}


class Run(NamedTuple):
    dataset: str
    condition: str
    seed: int

    def folder(self, study: Path) -> Path:
        return study / "runs" / safe_name(self.dataset) / quote(self.condition, safe="=,+") / f"seed-{self.seed}"

    def result_file(self, study: Path) -> Path:
        return self.folder(study).with_suffix(".json")

    def is_done(self, study: Path) -> bool:
        return self.result_file(study).exists() and "metrics" in read_json(self.result_file(study))


def cache_folder(study: Path, dataset: str) -> Path:
    return study / CACHE / safe_name(dataset)


def safe_name(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")


Name = Annotated[str, Meta(min_length=1, max_length=60)]


class AnalysisPlan(Options, kw_only=True, frozen=True):
    """What any study file may say. docs/studies.md describes each field."""

    plan: str = ""
    reading_times: dict[str, dict[str, Any]] = {}
    effects: dict[Name, dict[str, Any]] = {}
    suites: dict[Name, dict[str, Any]] = {}

    def __post_init__(self) -> None:
        for kind, name in self.analyses():
            keywords = set(map(keyword_of, getattr(self, kind)[name]))
            if "data" not in keywords or keywords & {"trust_remote_code", "reference"}:
                raise InputError(f"Each entry of {kind} needs `data`, and cannot hold trust_remote_code or reference.")
            data = getattr(self, kind)[name]["data"]
            paths = data if kind == "suites" and isinstance(data, list) and data else [data]
            if not all(isinstance(path, str) and path for path in paths):
                raise InputError(f"The `data` of {name} must be a path, and is {data!r}.")

    def analyses(self) -> list[tuple[str, str]]:
        """The kind and the name of each."""
        return [(kind, name) for kind in ("reading_times", "effects", "suites") for name in getattr(self, kind)]


class ScoringStudy(AnalysisPlan, kw_only=True, frozen=True):
    """A study of models that exist."""

    task: Literal["scoring"]
    models: list[str] | dict[str, str]
    reference: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.models or not self.analyses():
            raise InputError("A study of task scoring needs models, and reading_times, effects or suites.")
        names = [variant.name for variant in self.variants()]
        if self.reference not in (None, *names):
            raise InputError(
                f"The reference {self.reference!r} is not among the models.{suggestion(str(self.reference), names)}"
            )

    def variants(self) -> list[Variant]:
        return as_variants(self.models)


class Study(AnalysisPlan, kw_only=True, frozen=True):
    """A study that trains its models."""

    task: Literal["classifier", "lm"]
    datasets: Annotated[dict[Name, dict[str, Any]], Meta(min_length=1)]
    conditions: list[str] | dict[str, dict[str, Any] | str] = []
    penalties: list[NotNegative] = []
    control: bool = True
    seeds: Annotated[list[Seed], Meta(min_length=1)] = msgspec.field(default_factory=lambda: [0])
    settings: dict[str, Any] = {}
    contrasts: dict[str, list[tuple[str, str]]] | list[tuple[str, str]] | None = None
    metrics: list[str] = []
    test: Literal["sign-flip", "t"] = "sign-flip"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_grid()
        self._check_settings()

    def _check_grid(self) -> None:
        if self.task == "lm" and not self.penalties and not self.conditions:
            raise InputError("A study of task lm needs penalties or conditions.")
        if self.task == "classifier" and isinstance(self.conditions, dict):
            raise InputError("A classifier's conditions are a list of names.")
        if self.task == "classifier" and (not self.conditions or self.penalties or self.analyses()):
            raise InputError(
                "A study of task classifier needs conditions, and has no penalties, reading_times, effects or suites."
            )
        for name in ("conditions", "penalties", "seeds"):
            if len(set(getattr(self, name))) < len(getattr(self, name)):
                raise InputError(f"The study's {name} hold a value twice.")
        for name in self.conditions:
            if self.task == "classifier" and name not in CONDITIONS:
                raise InputError(f"There is no condition {name!r}.{suggestion(name, CONDITIONS)}")
        variants = self.variants()
        if len(self.datasets) * len(variants) * len(self.seeds) > MAX_RUNS:
            raise InputError(f"The study has more runs than the limit of {MAX_RUNS:,}.")
        for treatment, control, _ in self.planned_contrasts():
            for name in (treatment, control):
                if name not in variants:
                    raise InputError(f"A contrast names {name!r}, which is not among {', '.join(variants)}.")

    def _check_settings(self) -> None:
        """A file from someone else must not be able to run their code or upload a model."""
        reserved = ("condition", "penalty", "noise", "memory", "seed", "push_to_hub", "trust_remote_code")
        for name, entry in self.datasets.items():
            settings = self.settings | entry
            if "data" not in settings:
                raise InputError(f"The data set {name!r} has no `data`.")
            for keyword in map(keyword_of, settings):
                if keyword in reserved:
                    raise InputError(f"A study's settings cannot hold {keyword}: the grid or the command decides it.")

    def lm_conditions(self) -> dict[str, LMCondition]:
        """Those that the file names, by their settings."""
        if self.task != "lm":
            return {}
        written = self.conditions if isinstance(self.conditions, dict) else {name: name for name in self.conditions}
        conditions = [LMCondition.parse(name, settings) for name, settings in written.items()]
        refuse_repeats([condition.name for condition in conditions])
        for one, other in combinations(conditions, 2):
            if one.settings() == other.settings():
                raise InputError(f"The conditions {one.name} and {other.name} have the same settings.")
        if not self.analyses():
            for condition in conditions:
                condition.variant.refuse(SCORING_KEYS, "without reading_times, effects or suites")
        return {condition.name: condition for condition in conditions}

    def variants(self) -> dict[str, dict[str, Any]]:
        """Each condition, with the options that make it. A fixed gate brings the model that calibrates it."""
        if self.task == "lm":
            control = {CONTROL: {"noise": False, "penalty": 0.0}} if self.control else {}
            sweep = {f"penalty-{penalty:g}": {"penalty": penalty, "noise": True} for penalty in self.penalties}
            named = {name: condition.training_options() for name, condition in self.lm_conditions().items()}
            for name in named.keys() & (control | sweep).keys():
                raise InputError(f"The study has two conditions named {name!r}.")
            return control | sweep | named
        adaptive = [CALIBRATED_BY[name] for name in self.conditions if name in CALIBRATED_BY]
        return {name: {"condition": name} for name in [*self.conditions, *adaptive]}

    def runs(self) -> list[Run]:
        return [
            Run(name, condition, seed) for name in self.datasets for condition in self.variants() for seed in self.seeds
        ]

    def planned_contrasts(self) -> list[tuple[str, str, str]]:
        """Treatment, control and family."""
        if self.contrasts is not None:
            families = self.contrasts if isinstance(self.contrasts, dict) else {"planned": self.contrasts}
            return [(*pair, family) for family, pairs in families.items() for pair in pairs]
        names = self.variants()
        against_control = {"primary": [(name, CONTROL) for name in names if name != CONTROL]}
        defaults = against_control if self.task == "lm" else DEFAULT_CONTRASTS
        return [(*pair, family) for family, pairs in defaults.items() for pair in pairs if set(pair) <= set(names)]


def read_study(path: str | Path) -> Study | ScoringStudy:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold names and values, starting with `task:`.")
    return (ScoringStudy if content.get("task") == "scoring" else Study).parse(content)


def locate(value: Any, base: Path) -> Any:
    """A path, or several, as taken from the study file's folder. What is not there may be a name on the Hub."""
    if isinstance(value, list):
        return [locate(item, base) for item in value]
    if value is None:
        return None
    for name in (str(value), str(value).partition(",")[0]):  # Settings may follow a model's name.
        path = base / Path(name).expanduser()
        if path.exists():
            return f"{path}{str(value).removeprefix(name)}"
    return str(value)


def located(settings: dict[str, Any], base: Path) -> dict[str, Any]:
    named = {keyword_of(name): value for name, value in settings.items()}
    return {name: locate(value, base) if name in PATHS else value for name, value in named.items()}
