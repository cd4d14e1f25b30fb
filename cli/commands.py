"""Each command: check its paths, call its Python function, and print the result."""

import csv
import logging
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import analysis, train
from ..analysis.experiments.options import EffectOptions, SuiteOptions
from ..analysis.figures import figure_format
from ..analysis.options import (
    METHOD_COLUMNS,
    EvaluateOptions,
    InspectOptions,
    PredictOptions,
    ReadingTimeOptions,
    SurprisalOptions,
)
from ..common.files import check_output, is_on_hub, model_files, require_file, write_text
from ..common.options import Options
from ..common.variants import MEMORY_PARAMETERS, Variant
from ..errors import InputError
from ..train.classifier.options import ClassifierOptions
from ..train.lm.options import LMOptions
from ..train.options import ConvertOptions, ExportOptions, TrainOptions
from ..train.study.options import StudyOptions

log = logging.getLogger("cogformers")
EXPLAINED_ROWS = 20


def _check_models(*names: str | None) -> None:
    """Refuse a mistyped path before torch is imported, then import it, without transformers' own progress bars."""
    for name in filter(None, names):
        if not is_on_hub(name) and not Path(name).is_dir():
            raise InputError(f"{name} is a file, and a model is a folder.")
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))


def _sources(*models: str | None) -> list[str]:
    """Language models' names without their settings, which are checked."""
    return [Variant.of(model).source for model in models if model]


def _check_training(data: list[str | None], options: TrainOptions) -> None:
    for name in filter(None, data):
        is_on_hub(name, needs_owner=True)
    _check_models(*_sources(options.from_model), options.tokenizer)


def _check_outputs(outputs: dict[str, Any], inputs: list[Path]) -> None:
    """Given each output's path, or None, by its option."""
    option_of_file: dict[Path, str] = {}
    for option, path in outputs.items():
        if path is None:
            continue
        check_output(path, inputs)
        file = Path(path).resolve()
        if file in option_of_file:
            raise InputError(f"{option_of_file[file]} and {option} must be different files.")
        option_of_file[file] = option


def _write(table: Any, output: str | None, method: Iterable[str] = ()) -> None:
    from .display import output_table

    output_table(table, output, method)


def _check_analysis(args: Namespace, inputs: list[Path], *tables: str) -> None:
    """For a command that compares models, and has a figure and these further tables."""
    if args.figure:
        figure_format(args.figure)
    outputs = {f"--{name}": getattr(args, name) for name in ("output", *tables, "figure")}
    _check_outputs(outputs, [*inputs, *model_files(*_sources(*args.models))])
    if args.models:
        _check_models(*_sources(*args.models))


def _write_analysis(args: Namespace, found: Any, *tables: str) -> None:
    for name in tables:
        if getattr(args, name):
            _write(getattr(found, name), getattr(args, name))
    if args.figure:
        found.save_figure(args.figure)
    _write(found.results, args.output, [*METHOD_COLUMNS, *MEMORY_PARAMETERS])


def _end_run(output: str, auto_class: str) -> None:
    from ..train.processes import leave_processes

    leave_processes()
    log.info("The model is in %s. To load it:\n", output)
    log.info("    from transformers import %s", auto_class)
    log.info("    model = %s.from_pretrained(%r, trust_remote_code=True)", auto_class, output)


def demo(args: Namespace, options: Options) -> None:
    """Train both models for a minute, offline, and show what they learned."""
    _check_models()
    from .display import show_demo

    show_demo(train.run_demo(args.output))


def train_lm(args: Namespace, options: LMOptions) -> None:
    """Train a language model with a limited memory on text: a new WMGPT2, or any model with --from."""
    _check_training([*args.data, *args.validation], options)
    train.train_lm(args.data, args.output, args.validation, options=options)
    _end_run(args.output, "AutoModelForCausalLM")


def train_classifier(args: Namespace, options: ClassifierOptions) -> None:
    """Train the TCA-RMS-CLT classifier on a table of texts and labels."""
    _check_training([args.data, args.validation, args.test], options)
    if args.unlabelled:
        require_file(args.unlabelled)
    train.train_classifier(args.data, args.output, args.validation, args.test, args.unlabelled, options=options)
    _end_run(args.output, "AutoModelForSequenceClassification")


def predict(args: Namespace, options: PredictOptions) -> None:
    """Label each row of a file with a classifier."""
    if args.explain_rows is not None and not (args.explain or args.html):
        raise InputError("--explain-rows does not apply without --explain.")
    page = Path(args.html or Path(args.output or Path(args.path).name).with_suffix(".explained.html"))
    outputs = {"--output": args.output, "--html": page if args.explain or args.html else None}
    _check_outputs(outputs, [require_file(args.path), *model_files(args.model)])
    _check_models(args.model)
    from ..analysis.predictions import Predictor

    options.check_formats([args.path])
    predictor = Predictor(args.model, args.path, None, options)
    _write(predictor.chunks(options.all_scores), args.output)
    if args.explain or args.html:
        from ..analysis.report.explanation import explanation_page
        from .display import show_explanation

        explanation = predictor.explain(EXPLAINED_ROWS if args.explain_rows is None else max(args.explain_rows, 1))
        show_explanation(explanation, stderr=True)
        write_text(page, explanation_page(explanation))
        log.info("The page is %s", page)


def evaluate(args: Namespace, options: EvaluateOptions) -> None:
    """Score a classifier on a labelled table: each class, its confusions, its calibration and its errors."""
    inputs = [require_file(args.path), *model_files(args.model)]
    _check_outputs({"--output": args.output}, inputs)
    _check_models(args.model)
    from ..analysis.report.evaluation import check_report_folder
    from .display import show_evaluation

    if args.report:
        check_report_folder(args.report)
    found = analysis.evaluate(args.model, args.path, options=options)
    _write(found.results, args.output)
    show_evaluation(found)
    if args.report:
        log.info("The report is %s", analysis.evaluation_report(found, args.report, inputs))


def surprisal(args: Namespace, options: SurprisalOptions) -> None:
    """Give each word's surprisal under a causal language model."""
    check_output(args.output, [require_file(args.path), *model_files(*_sources(*args.models), args.tokenizer)])
    _check_models(*_sources(*args.models), args.tokenizer)
    method = [f"surprisal_{name}" for name in ("unit", *METHOD_COLUMNS)]
    if len(args.models) == 1:
        method.append("surprisal_model")
    _write(analysis.surprisal_chunks(args.models, args.path, args.tokenizer, options=options), args.output, method)


def reading_times(args: Namespace, options: ReadingTimeOptions) -> None:
    """Compare how well models' surprisals predict reading times."""
    inputs = [require_file(path) for path in (args.data, options.stimuli) if path]
    if options.reference:
        inputs += model_files(options.reference.partition(",")[0])
    _check_analysis(args, inputs, "comparisons", "selection", "predictors")
    fit = analysis.reading_times(args.models, args.data, options=options)
    if args.selection and fit.selection.empty:
        log.warning("%s has no rows: a choice needs two models beside any reference.", args.selection)
    for test in fit.comparisons.itertuples(index=False):
        log.info(
            f"{test.time_column}: ΔLL({test.model}) − ΔLL({test.against}) = {test.difference:.4f}, "
            f"95% CI {test.low:.4f} to {test.high:.4f}, p = {test.p_value:.2g}, Holm-corrected p = {test.p_holm:.2g}"
        )
    for row in fit.selection.itertuples(index=False):
        log.info(
            f"{row.time_column}: chosen among {row.among} inside the training folds, ΔLL = {row.delta_ll:.4f}, "
            f"95% CI {row.delta_ll_low:.4f} to {row.delta_ll_high:.4f}. The folds chose {row.chosen}."
        )
        if options.reference:
            log.info(
                f"  ΔLL(chosen) − ΔLL({row.against}) = {row.difference:.4f}, 95% CI {row.difference_low:.4f} to "
                f"{row.difference_high:.4f}, p = {row.difference_p:.2g}, Holm-corrected p = {row.difference_p_holm:.2g}"
            )
    _write_analysis(args, fit, "comparisons", "selection", "predictors")


def effects(args: Namespace, options: EffectOptions) -> None:
    """Give the effects that models predict for an experiment's items."""
    _check_analysis(args, [require_file(path) for path in (args.data, options.calibrate) if path], "items")
    _write_analysis(args, analysis.effects(args.models, args.data, options=options), "items")


def suites(args: Namespace, options: SuiteOptions) -> None:
    """Give models' accuracy on minimal pairs and SyntaxGym suites."""
    paths = map(Path, args.data)
    inputs = [file for path in paths for file in (path.iterdir() if path.is_dir() else [require_file(path)])]
    _check_analysis(args, inputs, "items", "comparisons")
    found = analysis.suites(args.models, args.data, options=options)
    widest = found.results.suite.iloc[-1]  # all suites together, or the only one
    for test in found.comparisons[found.comparisons.suite == widest].itertuples(index=False):
        log.info(
            f"{test.suite}: accuracy({test.model}) − accuracy({test.against}) = {test.difference:.4f}, "
            f"p = {test.p_value:.2g}, Holm-corrected p = {test.p_holm:.2g}"
        )
    _write_analysis(args, found, "items", "comparisons")


def inspect(args: Namespace, options: InspectOptions) -> None:
    """Write an HTML report on what models have learned."""
    for path in (options.text, options.prompts, options.data):
        if path:
            require_file(path)
    _check_models(*_sources(*args.models))
    log.info("The report is %s", analysis.inspect_models(args.models, args.output, options=options))


def study(args: Namespace, options: StudyOptions) -> None:
    """Run a planned grid of data sets, conditions and seeds, or of models and analyses, and write its statistics."""
    from ..train.study.file import Run, Study, read_study

    planned = read_study(args.file)
    if args.dry_run:
        rows = (
            [Run._fields, *planned.runs()]
            if isinstance(planned, Study)
            else [("analysis", "name"), *planned.analyses()]
        )
        csv.writer(sys.stdout, delimiter="\t", lineterminator="\n").writerows(rows)
        return
    if args.output is None:
        raise InputError("Name the folder for the results with --output.")
    _check_models()
    results = train.run_study(args.file, args.output, options=options)
    if results is None:
        return
    log.info("The report is %s", results.report)
    if isinstance(planned, Study):
        _check_runs(results)


def _check_runs(results: Any) -> None:
    if any("Too few" in note for note in results.contrasts.note):
        log.warning("Some contrasts have too few seeds to reach significance. contrasts.tsv marks them.")
    failed = (results.runs.status != "done").sum()
    if failed:
        raise InputError(
            f"{failed} of {len(results.runs)} runs failed. runs.tsv says why, and the same command retries."
        )


def convert(args: Namespace, options: ConvertOptions) -> None:
    """Save a model with its settings as a checkpoint, or import one of the working-memory paper's."""
    (source,) = _sources(args.source)
    _check_models(None if Path(source).is_file() else source, args.tokenizer)
    train.convert(args.source, args.output, args.tokenizer, options=options)
    _end_run(args.output, "AutoModelForCausalLM")


def export(args: Namespace, options: ExportOptions) -> None:
    """Export a classifier to ONNX, for serving without torch."""
    _check_models(args.model)
    log.info(
        "The model is %s, beside its tokenizer and labels.", train.export_onnx(args.model, args.output, options=options)
    )


def push(args: Namespace, options: Options) -> None:
    """Push a saved model to the Hub, with its code and a card."""
    if not Path(args.folder).is_dir():
        raise InputError(f"There is no folder {args.folder}.")
    log.info("Pushed to %s", train.push(args.folder, args.repository, args.public))
