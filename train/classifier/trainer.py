"""The trainer of the classifier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Sampler

from ...classification.examples import Example, collate, real_tokens
from ...classification.running import LayerMeans, diagnose, is_multi_label, layer_totals, probabilities
from ...common.inference import for_inference
from ...common.loading import Model
from ...errors import InputError
from ...modeling_common import token_positions
from ..trainer import CogformersTrainer
from .best_weights import BestWeights, Score
from .head import MOST_ROWS, CrossValidation, fit_head, needs_fitting


def mean_budgets(adaptive_model: Model, validation: Sequence[Example]) -> list[float]:
    """What calibrates a fixed gate: each layer's mean budget over the validation tokens."""
    return diagnose(for_inference(adaptive_model), validation).layers.budget


class SimilarLengths(Sampler[int]):
    """A random order in which each batch holds texts of similar length. It depends on the seed and the epoch alone."""

    def __init__(self, lengths: Sequence[int], batch_size: int, seed: int, pools: int = 8) -> None:
        self.pools = pools
        self.lengths = np.asarray(lengths)
        self.batch_size = batch_size
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch])
        batches = len(self) // self.batch_size
        order, rest = np.split(random.permutation(len(self)), [batches * self.batch_size])
        # Rows are sorted by length only within pools, which are small enough that batches differ between epochs.
        pool_size = self.batch_size * max(1, min(50, batches // self.pools))
        pool = np.arange(len(order)) // pool_size
        order = order[np.lexsort((self.lengths[order], pool))]
        shuffled_batches = random.permutation(order.reshape(-1, self.batch_size))
        return iter([*shuffled_batches.ravel().tolist(), *rest.tolist()])


class TCATrainer(CogformersTrainer):
    """A `Trainer` that fits IDF on the training split, batches by length and ends with the best evaluated model.

    With an `eval_dataset` and no `eval_strategy`, it evaluates after each epoch. A new head on a pretrained encoder
    is first fitted on frozen features.

    Args:
        adaptive_twin: a trained model whose mean budgets on `eval_dataset` calibrate a fixed gate.
        token_dropout: the share of tokens hidden at random in each training batch.
        weight_average: evaluate and keep a moving average of the weights, over this share of the run.
    """

    trains = "tca models"
    needed_method = "fit_idf"
    fitted_module = "gate"
    private_overrides = (*CogformersTrainer.private_overrides, "_evaluate", "_get_train_sampler")

    def __init__(
        self,
        *args: Any,
        adaptive_twin: Model | None = None,
        token_dropout: float = 0.0,
        weight_average: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.args.label_smoothing_factor:
            raise InputError("TCATrainer has no label smoothing. Leave label_smoothing_factor at 0.")
        self.token_dropout = token_dropout
        self.adaptive_twin = adaptive_twin
        self.compute_metrics: Any = self.compute_metrics or self._default_metrics
        users_collator = args[2] if len(args) > 2 else kwargs.get("data_collator")
        if users_collator is None:
            self.data_collator = partial(collate, limit=self.model.config.max_position_embeddings)
        if self.eval_dataset is not None and self.args.eval_strategy == "no":
            self.args.eval_strategy = type(self.args.eval_strategy)("epoch")
        if weight_average and self.args.load_best_model_at_end:
            raise InputError("Checkpoints do not hold the average, so leave out load_best_model_at_end.")
        self._kept = BestWeights(weight_average)
        self.add_callback(self._kept)
        self._rows = None if self.train_dataset is None else _token_rows(self.train_dataset)
        self._idf_is_stale = self.model.bert.gate.is_set("idf")  # A trained model keeps its own until it trains again.
        if not self._idf_is_stale:
            self._fit_idf(self.model)
        self._calibrate(self.model)
        self.cross_validation = self._fit_head(self.model)  # of that head, if one was fitted

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        if hasattr(self, "_rows"):
            self._fit_idf(model)
            self._calibrate(model)
            self._fit_head(model)
        return model

    def _fit_idf(self, model: Any) -> None:
        if self._rows is not None:
            model.fit_idf(self._rows, getattr(self.processing_class, "all_special_ids", ()))

    def _fit_head(self, model: Any) -> CrossValidation | None:
        if self._rows is None or not needs_fitting(model):
            return None
        chosen = set(np.random.default_rng(self.args.seed).permutation(len(self._rows))[:MOST_ROWS].tolist())
        examples = [example for index, example in enumerate(self.train_dataset) if index in chosen]
        return fit_head(model, examples, self.args.bf16)

    def _calibrate(self, model: Any) -> None:
        if self.adaptive_twin is not None:
            if self.eval_dataset is None:
                raise InputError("Calibrating the fixed gate needs an eval_dataset.")
            model.calibrate(mean_budgets(self.adaptive_twin, list(self.eval_dataset)))

    def _default_metrics(self, prediction: Any) -> dict[str, float]:
        from ...classification.metrics import classification_metrics  # slow to import

        config = self.model.config
        if config.problem_type == "regression":
            return {}
        logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
        labels = prediction.label_ids if is_multi_label(config) else prediction.label_ids.ravel()
        return classification_metrics(probabilities(logits, config), labels, is_multi_label(config))

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        args = self.args
        is_shuffled = args.train_sampling_strategy == "random" and not isinstance(self.train_dataset, IterableDataset)
        if self._rows is None or not is_shuffled:
            return super()._get_train_sampler(train_dataset)
        return SimilarLengths(
            lengths=[len(row) for row in self._rows],
            batch_size=args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            pools=8 if _encoder_of(self.model) is None else 2,  # Under an encoder, padding costs far more.
        )

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        mask = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(inputs["input_ids"])
        if model.training and self.token_dropout:
            kept = torch.rand(mask.shape, device=mask.device) >= self.token_dropout
            inputs = {"position_ids": token_positions(mask), **inputs, "attention_mask": mask * kept}
        elif not model.training:
            inputs = {**inputs, "output_budgets": True, "output_diagnostics": True}
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if not model.training:
            losses = self.model.label_loss(outputs["logits"], inputs["labels"], "none").view(len(mask), -1).mean(1)
            self._row_totals = torch.cat([losses[:, None], layer_totals(outputs, mask).flatten(1)], 1)
        return (loss, outputs) if return_outputs else loss

    def _summarise(self, rows: Tensor) -> dict[str, float]:
        totals = rows[:, 1:].unflatten(1, (self.model.config.num_hidden_layers, -1))
        return {"loss": rows[:, 0].mean().item(), **LayerMeans.from_totals(totals).as_metrics()}

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._idf_is_stale:
            self._fit_idf(self.model)
            self._idf_is_stale = False
        self._kept.clear()
        self.kept_step = None
        with self._fast_attention():
            result = super().train(*args, **kwargs)
        self.kept_step = self._kept.finish(self.model)
        return result

    @contextmanager
    def _fast_attention(self) -> Iterator[None]:
        """In bf16 on a CPU, the backward pass of fused attention is so slow that plain attention saves a quarter."""
        encoder = _encoder_of(self.model)
        if encoder is None or self.args.device.type != "cpu" or not self.args.bf16:
            yield
            return
        before = encoder.config._attn_implementation
        encoder.set_attn_implementation("eager")
        try:
            yield
        finally:
            encoder.set_attn_implementation(before)

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """An evaluation during training. The best is that of `metric_for_best_model` if it is set, then of the loss."""
        with self._kept.averaged(self.model):
            metrics = super()._evaluate(*args, **kwargs)
            if not self.args.load_best_model_at_end and "eval_loss" in metrics:
                name = f"eval_{(self.args.metric_for_best_model or 'loss').removeprefix('eval_')}"
                sign = 1 if self.args.greater_is_better else -1
                score = Score(sign * metrics.get(name, np.nan), -metrics["eval_loss"])
                self._kept.offer(self.model, score, self.state.global_step)
        return metrics

    def _save_extras(self, checkpoint: Path) -> None:
        if self.args.should_save and not self.is_fsdp_enabled:
            self._kept.save(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._kept.load(Path(resume_from_checkpoint), self.args.device)


def _encoder_of(model: Any) -> Model | None:
    return getattr(model.bert, "pretrained", None)


def _token_rows(dataset: Any) -> list[np.ndarray]:
    """The token ids of each example, without padding."""
    if hasattr(dataset, "select_columns") and dataset.column_names and "input_ids" in dataset.column_names:
        wanted = [name for name in ("input_ids", "attention_mask") if name in dataset.column_names]
        dataset = dataset.select_columns(wanted).with_format("numpy")
    try:
        return [real_tokens(example) for example in dataset]
    except KeyError as error:
        raise InputError("TCATrainer needs examples with input_ids. Tokenize the data set first.") from error
