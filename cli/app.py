"""The parser of `cogformers`, and how it ends. Nothing heavy is imported until the arguments have been checked."""

import argparse
import gc
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..analysis.experiments.options import EffectOptions, SuiteOptions
from ..analysis.options import EvaluateOptions, InspectOptions, PredictOptions, ReadingTimeOptions, SurprisalOptions
from ..common.allocator import reusing_memory
from ..common.options import Options, suggestion
from ..errors import InputError, naming_flags
from ..train.classifier.options import ClassifierOptions
from ..train.lm.options import LMOptions
from ..train.options import ConvertOptions, ExportOptions
from ..train.study.options import StudyOptions
from . import commands
from .arguments import ShowVersion, StoreOnce, add_options, given_options

_TABLE = "File to write instead of standard output: .tsv, .csv, .jsonl, .parquet or .xlsx."
_RUN = "Folder for the model. The same command resumes there."
_MODEL = "A folder, or a name on the Hub."
_LANGUAGE_MODEL = (
    "A folder, or a name on the Hub. Settings may follow it, as in NAME,memory=fading,half_life=8: memory (none, "
    "noisy, fading, alibi or fleeting) and its parameters, window, context_words, temperature, revision and label."
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cogformers", description="Transformers with human-like resource limits.")
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="Show the version.")
    top = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(parent: Any, name: str, run: Callable[..., None], options: type[Options] = Options) -> Any:
        made = parent.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        made.register("action", None, StoreOnce)
        made.set_defaults(run=run, options=options, parser=made)
        if options is EffectOptions:  # A condition may be named -gap, which argparse would take for an option.
            made._negative_number_matcher = re.compile(r"-[^-]")
        made_commands.append(made)
        return made.add_argument

    made_commands: list[argparse.ArgumentParser] = []
    add = command(top, "demo", commands.demo)
    add("--output", default="cogformers-demo", metavar="DIR", help="Folder for the models and the report.")

    train = top.add_parser("train", help="Train a language model or a classifier.")
    models = train.add_subparsers(title="models", metavar="MODEL", required=True)
    add = command(models, "lm", commands.train_lm, LMOptions)
    paths = {"nargs": "+", "action": "extend", "metavar": "PATH"}
    add("--data", required=True, help="Text files, tables, folders of them, or a Hub data set.", **paths)
    add("--validation", default=[], help="By default the end of the training data is held out.", **paths)
    add("--output", required=True, metavar="DIR", help=_RUN)

    add = command(models, "classifier", commands.train_classifier, ClassifierOptions)
    add("--data", required=True, metavar="PATH", help="A table, a folder with train.csv and so on, or a Hub data set.")
    add("--validation", metavar="PATH", help="By default the training data is split, or cross-validated.")
    add("--test", metavar="PATH", help="Scored once, at the end.")
    add("--unlabelled", metavar="PATH", help="Further texts for --distil: a table, or plain text with a text a line.")
    add("--output", required=True, metavar="DIR", help=_RUN)

    add = command(top, "predict", commands.predict, PredictOptions)
    add("model", metavar="MODEL", help=_MODEL)
    add("path", metavar="PATH", help="A table, or plain text with a text a line.")
    add("--output", metavar="FILE", help=_TABLE)
    add(
        "--explain",
        action="store_true",
        help="Show which words decided each label, and their budgets, here and as a page.",
    )
    add("--explain-rows", type=int, metavar="N", help="Rows to explain. The default is the first 20.")
    add("--html", metavar="FILE", help="The page to write. The default is named after the output or the input.")

    add = command(top, "evaluate", commands.evaluate, EvaluateOptions)
    add("model", metavar="MODEL", help=_MODEL)
    add("path", metavar="PATH", help="A table of texts and labels.")
    add("--output", metavar="FILE", help=_TABLE)
    add("--report", metavar="DIR", help="Folder for report.html, with all its tables and figures.")

    add = command(top, "surprisal", commands.surprisal, SurprisalOptions)
    add("models", nargs="+", metavar="MODEL", help=_LANGUAGE_MODEL)
    add("path", metavar="PATH", help="Plain text with a text a line, or a table with a text or a word a row.")
    add("--tokenizer", metavar="NAME", help="Tokenizer to use, if the model comes without one.")
    add("--output", metavar="FILE", help=_TABLE)

    add = command(top, "reading-times", commands.reading_times, ReadingTimeOptions)
    add("models", nargs="*", metavar="MODEL", help=_LANGUAGE_MODEL)
    add("--data", required=True, metavar="PATH", help="A table with a row a word, or a row a participant and word.")
    add("--output", metavar="FILE", help=_TABLE)
    add("--comparisons", metavar="FILE", help="Also write the paired tests between models.")
    add("--selection", metavar="FILE", help="Also write the gain of a model that is chosen inside the training folds.")
    add("--predictors", metavar="FILE", help="Also write the rows with all their predictors, for use in R.")
    add("--figure", metavar="FILE", help="Also plot the fits, against a setting that is swept: .png, .pdf or .svg.")

    add = command(top, "effects", commands.effects, EffectOptions)
    add("models", nargs="+", metavar="MODEL", help=_LANGUAGE_MODEL)
    add("--data", required=True, metavar="PATH", help="A table with a row a sentence, a region or an item.")
    add("--output", metavar="FILE", help=_TABLE)
    add("--items", metavar="FILE", help="Also write the words and the surprisal of each sentence's regions.")
    add("--figure", metavar="FILE", help="Also plot the effects: .png, .pdf or .svg.")

    add = command(top, "suites", commands.suites, SuiteOptions)
    add("models", nargs="+", metavar="MODEL", help=_LANGUAGE_MODEL)
    add("--data", required=True, help="SyntaxGym suites, tables of minimal pairs, or folders of them.", **paths)
    add("--output", metavar="FILE", help=_TABLE)
    add("--items", metavar="FILE", help="Also write the verdict on each item.")
    add("--comparisons", metavar="FILE", help="Also write the paired tests between models, for each suite.")
    add("--figure", metavar="FILE", help="Also plot the accuracies: .png, .pdf or .svg.")

    add = command(top, "inspect", commands.inspect, InspectOptions)
    add("models", nargs="+", metavar="MODEL", help=_LANGUAGE_MODEL)
    add("--output", required=True, metavar="DIR", help="Folder for report.html, its tables and its figures.")

    add = command(top, "study", commands.study, StudyOptions)
    add("file", metavar="FILE", help="The study, in YAML.")
    add("--output", metavar="DIR", help="Folder for the results. The same command continues there.")
    add("--dry-run", action="store_true", help="List the runs, and do none.")

    add = command(top, "convert", commands.convert, ConvertOptions)
    add("source", metavar="SOURCE", help=f"{_LANGUAGE_MODEL} Or a .pt file of the working-memory paper's authors.")
    add("--output", required=True, metavar="DIR", help="A new folder for the model.")
    add("--tokenizer", metavar="NAME", help="Tokenizer to use, if the model comes without one.")

    add = command(top, "export", commands.export, ExportOptions)
    add("model", metavar="MODEL", help=_MODEL)
    add("--output", required=True, metavar="DIR", help="A new folder for model.onnx, tokenizer.json and labels.json.")

    add = command(top, "push", commands.push)
    add("folder", metavar="DIR", help="A saved model.")
    add("repository", metavar="REPO", help="OWNER/NAME")
    add("--public", action="store_true", help="Make a new repository public.")

    for made in made_commands:
        add_options(made, made.get_default("options"))
    return parser


@naming_flags()
def run(argv: Sequence[str]) -> None:
    args, unknown = build_parser().parse_known_args(argv or ["--help"])
    if getattr(args, "run", None) is commands.surprisal:  # argparse leaves over the names that follow an option.
        names = [*args.models, args.path, *(word for word in unknown if not word.startswith("-"))]
        *args.models, args.path = names
        unknown = [word for word in unknown if word.startswith("-")]
    if unknown:
        flag = unknown[0].partition("=")[0]
        hint = suggestion(flag, args.parser._option_string_actions)
        if "arguments" in args and flag.startswith("--"):
            hint += " Fields of TrainingArguments go after --set, as NAME=VALUE."
        raise InputError(f"{args.parser.prog} does not take {flag}.{hint}")
    with reusing_memory():
        args.run(args, given_options(args, args.options))


def main() -> None:
    is_main_process = os.environ.get("RANK", "0") == "0"
    log = logging.getLogger("cogformers")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if is_main_process else logging.ERROR)
    log.propagate = False
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C: stop workers and remove scratch files
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    gc.set_threshold(50_000)  # importing the libraries makes a million objects, and none of them is garbage
    try:
        run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains when it flushes
        sys.exit(141)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}" if is_main_process else 1)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
