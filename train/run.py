"""The course of a training command, for either model: its folder, training, saving and pushing."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from ..common.allocator import reusing_memory
from ..common.files import write_json, write_text
from ..common.loading import load_tokenizer
from ..common.messages import log, progress
from ..errors import InputError, option
from .processes import on_main_process
from .publish import hub
from .publish.card import CARD, RECORD, model_card, training_record
from .recipe import Recipe
from .results import RunResults
from .run_folder import SOURCE, RunFolder
from .trainer import CogformersTrainer

_SHOWN = ("loss", "perplexity", "precision_cost", "decay_mean", "accuracy", "macro_f1")

MakeTrainer = Callable[[RunFolder], CogformersTrainer]
Measure = Callable[[CogformersTrainer, Path], RunResults]  # the final metrics, from the trainer and its saved model


@reusing_memory()
def run(
    output: str | Path, recipe: Recipe, data_identity: dict[str, str], make_trainer: MakeTrainer, measure: Measure
) -> RunResults:
    """Train in a folder, or go on where the same run stopped."""
    options = recipe.options
    folder = RunFolder(output)
    identity = {"data": data_identity, "min_rows": options.min_rows, **recipe.identity}
    if recipe.start is not None:
        identity[SOURCE] = on_main_process(recipe.start.fingerprint)
    repository = options.push_to_hub

    with ExitStack() as stack:
        on_main_process(lambda: stack.enter_context(folder.claimed(identity, recipe.unsaid())))
        if repository:
            on_main_process(lambda: hub.create_repository(repository, options.public))
        # Checkpoints serve only to resume, and go at the end, unless the user has ever said how to save them.
        if not {"save_strategy", "save_steps", "save_total_limit"}.isdisjoint(recipe.arguments):
            on_main_process(folder.keep_mark.touch)

        results = on_main_process(folder.results)
        if results is None:
            results = _train(folder, recipe, make_trainer(folder), measure)
        else:
            log.info("This run is already finished.")
        on_main_process(folder.tidy)

        if repository:
            branch = recipe.arguments.get("hub_revision")
            address = on_main_process(lambda: hub.push(folder.path, repository, options.public, branch))
            log.info("Pushed to %s", address)
    return results


def _train(folder: RunFolder, recipe: Recipe, trainer: CogformersTrainer, measure: Measure) -> RunResults:
    for callback in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(callback)
    trainer.add_callback(Progress)
    log.info("The device is %s.", trainer.args.device)

    checkpoint = on_main_process(folder.last_checkpoint)
    if checkpoint is not None:
        log.info("Resuming from %s", checkpoint)
        if load_tokenizer(checkpoint).get_vocab() != trainer.processing_class.get_vocab():
            remedy = f"If cogformers 0.1.0 began this run, pass {option('min_rows', 1)}."
            raise InputError(f"{checkpoint} has another tokenizer. {remedy}")
    output = trainer.train(None if checkpoint is None else str(checkpoint))

    staged = folder.scratch / "model"
    trainer.save_model(str(staged), _internal_call=True)
    results = measure(trainer, staged)
    results.training = output.metrics | results.training
    on_main_process(lambda: _describe(staged, recipe, trainer, results))
    on_main_process(lambda: folder.publish(staged, results))
    return results


def _describe(staged: Path, recipe: Recipe, trainer: CogformersTrainer, results: RunResults) -> None:
    """Put a card and the record of training beside a saved model."""
    record: dict[str, Any] = training_record(trainer) | {"metrics": results.flat(), "base_model": None}
    if recipe.start is not None and (commit := recipe.start.hub_commit()):
        record["base_model"] = recipe.start.name
        record["settings"]["base_model_revision"] = commit
    write_json(staged / RECORD, record)
    write_text(staged / CARD, model_card(trainer.model.config.to_dict(), record, recipe.options.push_to_hub))
    trainer.state.save_to_json(str(staged / "trainer_state.json"))
    (staged / "training_args.bin").unlink()  # a pickle


class Progress(TrainerCallback):
    """A bar on a terminal, and a line for each log. Trainer's own callbacks print to standard output."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress(state.max_steps, "step", done=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        shown = [f"{name} {value:.4g}" for name, value in logs.items() if name.removeprefix("eval_") in _SHOWN]
        if shown and hasattr(self, "bar"):
            self.bar.clear()
            log.info("Step %d of %d: %s", state.global_step, state.max_steps, ", ".join(shown))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
        del self.bar
