"""What both trainers add to `transformers.Trainer`: seeding, guards against divergence, and careful pushes."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import HubStrategy

from ..common.allocator import reusing_memory
from ..common.files import read_json, write_json
from ..common.hardware import own_random_numbers, seed_device
from ..errors import InputError
from .processes import on_main_process
from .publish import hub
from .publish.background import BackgroundPush
from .publish.card import CARD, model_card, training_record

LOSS_TOTAL = "loss_total.json"


def _seed(args: Any, step: int) -> int:
    return int(np.random.SeedSequence([args.seed, args.process_index, step]).generate_state(1)[0])


@contextmanager
def _saving() -> Iterator[None]:
    """torch and safetensors report a full disk with errors of their own."""
    try:
        yield
    except (RuntimeError, SafetensorError) as error:
        raise OSError(f"Cannot save, perhaps because the disk is full ({str(error).splitlines()[0]})") from error


class SeedEachStep(TrainerCallback):
    """Each process gets noise and dropout of its own, and a resumed run gets what an undisturbed one would."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        seed_device(_seed(args, state.global_step + 1), args.device)


def _require_private_methods(names: Iterable[str]) -> None:
    for name in names:
        if not hasattr(Trainer, name):
            raise RuntimeError(
                f"cogformers overrides Trainer.{name}, which transformers {transformers.__version__} lacks, so "
                "training would go wrong unnoticed. Upgrade cogformers, or install an earlier transformers."
            )


class CogformersTrainer(Trainer):
    trains: str  # in words
    needed_method: str  # A model must have this. Its class says nothing, since it may come from remote code.
    fitted_module: str  # what the trainer fits beside the weights, which an adapter must therefore hold too
    private_overrides: tuple[str, ...] = (
        "_load_from_checkpoint",
        "_push_from_checkpoint",
        "_run_epoch",
        "_save_optimizer_and_scheduler",
        "_save_rng_state",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _require_private_methods(self.private_overrides)
        super().__init__(*args, **kwargs)
        if not hasattr(self.model, self.needed_method):
            raise InputError(f"{type(self).__name__} trains {self.trains}, not {type(self.model).__name__}.")
        if hasattr(self.model, "peft_config"):
            self._save_with_adapter()
        self._background = BackgroundPush()
        self.kept_step: int | None = None  # of the weights that training ended with, if not the last
        self.args.logging_nan_inf_filter = False  # it would hide a non-finite loss, and it stalls a GPU every step
        self.add_callback(SeedEachStep)
        self._row_totals: Tensor | None = None  # left by compute_loss: figures for each row of its batch
        self._evaluated: list[Tensor] = []
        self._loss_only = False
        self._loss_total: Tensor | None = None  # over all steps of the run, those before a resume too

    def _save_with_adapter(self) -> None:
        from peft.utils.other import set_additional_trainable_modules

        for name, adapter in self.model.peft_config.items():
            if self.fitted_module not in (adapter.modules_to_save or ()):
                only_ours = copy.copy(adapter)
                only_ours.modules_to_save = [self.fitted_module]
                only_ours.trainable_token_indices = None
                set_additional_trainable_modules(self.model, only_ours, self.model.config, name)
                adapter.modules_to_save = [*(adapter.modules_to_save or ()), self.fitted_module]

    @reusing_memory()
    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._loss_total = None
        output = super().train(*args, **kwargs)
        if self.args.push_to_hub:
            on_main_process(self._background.finish)
        return output._replace(training_loss=output.metrics["train_loss"])

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self._loss_total is not None:
            self._loss_total += loss
        return loss

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        stored = Path(resume_from_checkpoint, LOSS_TOTAL)
        self._loss_total = torch.tensor(read_json(stored), device=self.args.device) if stored.exists() else None

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step == 0:
            self._loss_total = torch.zeros((), device=self.args.device)
        if self.state.global_step < self.state.max_steps:  # resumed at its last step, Trainer would take one more
            super()._run_epoch(*args, **kwargs)

    def create_model_card(self, model_name: str | None = None, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            folder = Path(self.args.output_dir)
            card = model_card(self.model.config.to_dict(), training_record(self), self.hub_model_id or model_name)
            (folder / CARD).write_text(card, encoding="utf-8")

    def init_hf_repo(self, token: str | None = None, **kwargs: Any) -> None:
        if self.args.hub_strategy not in (HubStrategy.END, HubStrategy.EVERY_SAVE):
            raise InputError("Optimiser states are never pushed, so hub_strategy must be every_save or end.")
        if self.is_world_process_zero():
            name = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
            private = kwargs.get("private") if kwargs.get("private") is not None else self.args.hub_private_repo
            self.hub_model_id = hub.create_repository(name, private is False, token or self.args.hub_token)
            self.push_in_progress = None

    def push_to_hub(
        self, commit_message: str = "End of training", blocking: bool = True, token: str | None = None, **kwargs: Any
    ) -> str | None:
        """Save, then upload the model, its code, its tokenizer and a card, and nothing else in the folder."""
        if self.hub_model_id is None:
            self.init_hf_repo(token, **kwargs)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self._background.finish()
        return self._uploader(commit_message, token, kwargs.get("revision"))(Path(self.args.output_dir))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.hub_strategy != HubStrategy.END and self.is_world_process_zero():
            upload = self._uploader(f"Training in progress, step {self.state.global_step}")
            self._background.start(Path(checkpoint_folder), upload)

    def _uploader(self, message: str, token: str | None = None, revision: str | None = None) -> Callable[[Path], str]:
        """What uploads a folder with the record of this moment."""
        return partial(
            hub.upload,
            repository=self.hub_model_id,
            record=training_record(self),
            message=message,
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
        )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_loss" in logs and self._loss_total is not None:  # Trainer's leaves out the steps before a resume.
            logs["train_loss"] = self._mean_loss_total() / max(self.state.global_step, 1)
        if not all(np.isfinite(logs[name]) for name in ("loss", "train_loss") if name in logs):
            raise self._diverged("The loss is")
        super().log(logs, start_time)

    def _mean_loss_total(self) -> float:
        return self.accelerator.reduce(self._loss_total, "mean").item()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        norm = torch.nn.utils.get_total_norm([weight.detach() for weight in self.model.parameters()], torch.inf)
        if not self.accelerator.is_fsdp2 and not norm.isfinite():
            raise self._diverged("The weights are")
        with _saving():
            if self._saves_only_shards() and not self.is_in_train:
                self._save(output_dir, self.accelerator.get_state_dict(self.model))
            super().save_model(output_dir, _internal_call)

    def _saves_only_shards(self) -> bool:
        """Under FSDP 2's default, Trainer keeps shards in its checkpoints, and `save_model` saves nothing."""
        return self.is_fsdp_enabled and "FULL" not in str(self.accelerator.state.fsdp_plugin.state_dict_type)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with _saving():
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self._loss_total is not None:
            total = self._mean_loss_total()
            if self.args.should_save:
                write_json(Path(output_dir, LOSS_TOTAL), total)
        with _saving():
            self._save_extras(Path(output_dir))
            super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # trainer_state.json comes next, and marks the checkpoint as complete

    def _save_extras(self, checkpoint: Path) -> None:
        """Add the trainer's own state to a checkpoint."""

    def _diverged(self, subject: str) -> InputError:
        return InputError(f"{subject} not finite by step {self.state.global_step}. Lower the learning rate.")

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        self._row_totals = None
        self._loss_only = prediction_loss_only
        result = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if self._row_totals is not None:  # by row, so that rows repeated to fill a process's last batch are left out
            self._evaluated.append(self.accelerator.gather_for_metrics(self._row_totals))
        self._loss_only = False
        return result

    @reusing_memory()
    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """As Trainer's, with the same noise each time, so that two evaluations differ only by the weights."""
        self._evaluated = []
        with own_random_numbers(_seed(self.args, 0), self.args.device):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._evaluated:
            metrics = self._summarise(torch.cat(self._evaluated))
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def _summarise(self, rows: Tensor) -> dict[str, float]:
        """Metrics from the `_row_totals` of every evaluated row."""
        raise NotImplementedError
