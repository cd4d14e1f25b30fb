"""The trainer of WMGPT2, whose loss is cross-entropy + λ · precision cost."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from ..errors import InputError
from ..head_loss import IGNORED, next_token_targets
from .base_trainer import CogformersTrainer

# Adam moves θ's raw value by about one learning rate a step. This is the sum of the paper's rate over its run.
PAPER_TRAVEL = 5.265
_DECAY = r"(?<!original_module)\.raw_decay$"  # peft keeps the original beside the copy that it trains


class WMTrainer(CogformersTrainer):
    """A `Trainer` that learns θ under the penalty `config.precision_penalty`.

    Args:
        decay_learning_rate: θ's peak learning rate. By default it is scaled so that θ can travel as far in this run,
            however short, as it could in the paper's.
    """

    model_type = "wmgpt2"
    fitted_module = "memory"

    def __init__(self, *args: Any, decay_learning_rate: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.label_smoother is not None:
            raise InputError("WMTrainer has no label smoothing, which would bias surprisals. Leave it at 0.")
        self.decay_learning_rate = decay_learning_rate
        self._terms: list[Tensor] = []  # since the last log, for each batch: summed cross-entropy, tokens, cost
        self._learn_decay(True)

    def _learn_decay(self, learn: bool) -> None:
        self._raw_decay().requires_grad_(learn and self.model.config.memory_noise)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._learn_decay(True)
        try:
            return super().train(*args, **kwargs)
        finally:
            self._learn_decay(False)  # a stock Trainer that gets the model next must leave θ alone

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        model.learn_decay(model.config.memory_noise)
        return model

    def _raw_decay(self) -> Any:
        return next(weight for name, weight in self.model.named_parameters() if re.search(_DECAY, name))

    def _decay_group(self, optimizer: Any) -> int | None:
        """The index of the optimiser's group that holds θ."""
        decay = self._raw_decay()
        return next((i for i, g in enumerate(optimizer.param_groups) if any(p is decay for p in g["params"])), None)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Give θ a group of its own without weight decay, unless a scheduler is already bound to the groups."""
        optimizer = super().create_optimizer(*args, **kwargs)
        decay, index = self._raw_decay(), self._decay_group(optimizer)
        if self.lr_scheduler is None and self.model.config.memory_noise:
            if index is not None and len(optimizer.param_groups[index]["params"]) == 1:
                optimizer.param_groups[index]["weight_decay"] = 0.0
                return optimizer
            for group in optimizer.param_groups:
                group["params"] = [weight for weight in group["params"] if weight is not decay]
            getattr(optimizer, "optimizer", optimizer).add_param_group({"params": [decay], "weight_decay": 0.0})
        elif index is None and self.model.config.memory_noise:
            raise InputError("The optimiser lacks θ. Call model.learn_decay(True) before building it.")
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        users_own = self.lr_scheduler is not None
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        optimizer = optimizer or self.optimizer
        if users_own or not self.model.config.memory_noise or (index := self._decay_group(optimizer)) is None:
            return scheduler
        factor = scheduler.lr_lambdas[index] if isinstance(scheduler, LambdaLR) else lambda step: 1.0
        rate = self.decay_learning_rate or PAPER_TRAVEL / max(sum(map(factor, range(num_training_steps))), 1)
        optimizer.param_groups[index].update(initial_lr=rate, lr=rate * factor(0))
        if isinstance(scheduler, LambdaLR):
            scheduler.base_lrs[index] = rate
        return scheduler

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        targets = [{"labels": b["labels"], "shift_labels": _targets(b)} if "labels" in b else b for b in batch_samples]
        return super()._get_num_items_in_batch(targets, device)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if inputs.get("labels") is None:
            raise InputError("The batch has no labels. Use DataCollatorForLanguageModeling(tokenizer, mlm=False).")
        config, tokens = self.model.config, (_targets(inputs) != IGNORED).sum(1)
        skip_logits = self._loss_only or not return_outputs
        inputs = {**inputs, "use_cache": False, "output_loss_terms": True, "skip_logits": skip_logits}
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)

        cost = outputs["precision_cost"].mean()
        penalty = config.precision_penalty * cost * config.memory_noise
        if model.training and (num_items_in_batch is not None or self.compute_loss_func is not None):
            # The cross-entropy is already this batch's share of the step, and Trainer will not divide again.
            penalty = penalty / getattr(self, "current_gradient_accumulation_steps", 1)
        if outputs.get("token_losses") is not None:
            sums = outputs["token_losses"].detach().sum(1)
            self._row_totals = torch.stack([sums, tokens.to(sums), cost.detach().to(sums).expand_as(sums)], 1)
            if model.training:
                self._terms.append(torch.cat([self._row_totals[:, :2].sum(0), self._row_totals[0, 2:]]))
        return (loss + penalty, outputs) if return_outputs else loss + penalty

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._terms:
            terms, self._terms = self.accelerator.gather(torch.stack(self._terms)), []
            logs.update(self._summarise(terms) | {"loss": logs["loss"]})
        super().log(logs, start_time)

    @torch.no_grad()
    def _summarise(self, rows: Tensor) -> dict[str, float]:
        total, tokens, cost = rows.cpu().double().sum(0).tolist()
        cross_entropy, cost, config = total / max(tokens, 1), cost / len(rows), self.model.config
        raw = self._raw_decay()
        decay = torch.nn.functional.softplus(raw.full_tensor() if hasattr(raw, "full_tensor") else raw)  # FSDP's shards
        return {
            "loss": cross_entropy + config.precision_penalty * cost * config.memory_noise,
            "cross_entropy": cross_entropy,
            "perplexity": math.exp(min(cross_entropy, 700)),
            "precision_cost": cost,
            "decay_mean": decay.mean().item(),
            "decay_min": decay.min().item(),
            "decay_max": decay.max().item(),
        }


def _targets(batch: Any) -> Tensor:
    if "shift_labels" in batch:
        return batch["shift_labels"]
    return next_token_targets(batch["labels"], batch.get("attention_mask"))
