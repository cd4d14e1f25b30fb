"""The trainer of any model with a limited memory, whose loss is cross-entropy + λ · precision cost."""

import math
import re
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers.training_args import OptimizerNames

from ...classification.examples import real_tokens
from ...common.messages import log
from ...errors import InputError
from ...memory import abilities, decay_from_raw, memory_kind
from ...modeling_common import IGNORED, next_token_targets
from ..trainer import CogformersTrainer
from . import decay_schedule
from .muon import MuonAdamW

CALIBRATION_TOKENS = 512
# Tokens × layers × width of a run. Compiling takes half a minute, which half of this wins back.
WORTH_COMPILING = 1e10
NARROWEST_TO_COMPILE = 512  # A narrower model's tensors stay in the cache, so it gains nothing.
_DECAY = r"(?<!original_module)\.raw_decay$"  # peft keeps the original beside the copy that it trains


class WMTrainer(CogformersTrainer):
    """A `Trainer` that learns θ under the penalty `config.precision_penalty`.

    Args:
        decay_learning_rate: θ's peak learning rate, where 0 freezes θ. By default θ rises only as fast as the weights
            can follow. A rate that you give has no such guard.
        muon: whether a model of our recipe takes Muon in place of the default `optim`. Any other `optim`, an
            optimiser of your own and peft's adapters never do.
    """

    trains = "wmgpt2 models and others with a limited memory"
    needed_method = "precision_cost"
    fitted_module = "memory"
    private_overrides = (
        *CogformersTrainer.private_overrides,
        "_build_accelerator_args",
        "_clip_grad_norm",
        "_get_num_items_in_batch",
    )
    optimizer: Any

    def __init__(self, *args: Any, decay_learning_rate: float | None = None, muon: bool = True, **kwargs: Any) -> None:
        if decay_learning_rate is not None and not 0 <= decay_learning_rate < math.inf:
            raise InputError(f"decay_learning_rate must be a number of at least 0, not {decay_learning_rate!r}.")
        self.decay_learning_rate = decay_learning_rate
        self.muon = muon
        self._fuses: bool | None = None  # decided at a run's first batch
        super().__init__(*args, **kwargs)
        if self.label_smoother is not None:
            raise InputError("WMTrainer has no label smoothing, which would bias surprisals. Leave it at 0.")
        if decay_learning_rate and self.lr_scheduler is not None:
            raise InputError("Your scheduler sets θ's learning rate. Leave out decay_learning_rate.")
        users_group = self._decay_group()
        self._user_sets_decay_rate = self.lr_scheduler is not None or (
            users_group is not None and len(users_group["params"]) == 1 and decay_learning_rate is None
        )
        self._terms: list[Tensor] = []  # since the last log, for each batch: summed cross-entropy, tokens, cost
        self._raw_decay().requires_grad_(self.learns_decay)
        if abilities(self.model.config).needs_calibration and not self.model.is_calibrated():
            self._calibrate_memory()

    def _calibrate_memory(self) -> None:
        """On the first tokens of the training data, which are the same in every process."""
        length = min(CALIBRATION_TOKENS, self.model.config.context)
        rows = (real_tokens(example).tolist() for example in self.train_dataset or ())
        ids = list(islice(chain.from_iterable(rows), length))
        if ids:
            self.model.calibrate_memory(torch.tensor([ids]))

    @property
    def learns_decay(self) -> bool:
        return abilities(self.model.config).is_trainable and self.decay_learning_rate != 0

    @property
    def penalty_weight(self) -> float:
        """λ."""
        return self.model.config.precision_penalty if abilities(self.model.config).is_penalised else 0.0

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._raw_decay().requires_grad_(self.learns_decay)
        self._fuses = None
        try:
            return super().train(*args, **kwargs)
        finally:
            self._raw_decay().requires_grad_(False)  # a stock Trainer that gets the model next must leave θ alone

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self._fuses is None:
            self._fuses = self._can_fuse() and (self.args.torch_compile or self._is_worth_compiling(inputs))
        fusing = getattr(self.model, "fusing", nullcontext)  # The code in a checkpoint of format 1 has none.
        with fusing() if self._fuses else nullcontext():
            return super().training_step(model, inputs, *args, **kwargs)

    def _can_fuse(self) -> bool:
        """Whether it can compile the element-wise work alone. On a CPU that beats compiling the whole model."""
        is_default_backend = self.args.torch_compile_backend in (None, "inductor") and not self.args.torch_compile_mode
        return self.args.device.type == "cpu" and is_default_backend

    def _is_worth_compiling(self, batch: Any) -> bool:
        config = self.model.config.get_text_config()
        batches = self.state.max_steps * self.args.gradient_accumulation_steps
        tokens = batches * batch["labels"].numel() if "labels" in batch else 0
        is_long = tokens * config.num_hidden_layers * config.hidden_size >= WORTH_COMPILING
        return is_long and config.hidden_size >= NARROWEST_TO_COMPILE

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        if self._can_fuse():
            del arguments["dynamo_plugin"]
        return arguments

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        model.learn_decay(abilities(model.config).is_trainable and self.decay_learning_rate != 0)
        return model

    def _raw_decay(self) -> Any:
        return next(weight for name, weight in self.model.named_parameters() if re.search(_DECAY, name))

    def _decay_group(self) -> dict[str, Any] | None:
        """The optimiser's group that holds θ."""
        decay = self._raw_decay()
        groups = [] if self.optimizer is None else self.optimizer.param_groups
        return next((group for group in groups if any(weight is decay for weight in group["params"])), None)

    def _has_our_recipe(self) -> bool:
        return getattr(self.model.config, "recipe", "paper") == "ours"  # a checkpoint's own code may know no recipes

    def _is_new(self) -> bool:
        """Whether the model was neither loaded nor trained, which would have moved its last norm's gains from 1."""
        was_loaded = getattr(self.model, "was_loaded", True)  # code that lacks the field came with a checkpoint
        return not was_loaded and bool((self.model.get_decoder().ln_f.weight == 1).all())

    def _flattens_weights(self) -> bool:
        return self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2)

    def _takes_muon(self) -> bool:
        chosen_by_user = self.args.optim != OptimizerNames.ADAMW_TORCH_FUSED or self.optimizer_cls_and_kwargs
        if chosen_by_user or not self.muon or not self._has_our_recipe() or hasattr(self.model, "peft_config"):
            return False
        if self._flattens_weights():
            log.warning("DeepSpeed and FSDP 1 flatten the matrices that Muon needs, so this run takes AdamW.")
            return False
        return True

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Choose Muon where it applies, and give θ a group of its own without weight decay."""
        if self.optimizer is None and self._takes_muon():
            log.info("The blocks' matrices take Muon, and the other weights AdamW.")
            self.optimizer = MuonAdamW(
                self.model,
                decayed=self.get_decay_parameter_names(self.model),
                lr=self.args.learning_rate,
                betas=(self.args.adam_beta1, self.args.adam_beta2),
                eps=self.args.adam_epsilon,
                weight_decay=self.args.weight_decay,
            )
        optimizer = super().create_optimizer(*args, **kwargs)
        if not self.learns_decay:
            return optimizer
        decay = self._raw_decay()
        group = self._decay_group()
        if self._user_sets_decay_rate:
            if group is None:
                raise InputError("The optimiser lacks θ. Call model.learn_decay(True) before building it.")
        elif group is not None and len(group["params"]) == 1:
            group["weight_decay"] = 0.0
        else:
            if group is not None:
                group["params"] = [weight for weight in group["params"] if weight is not decay]
            getattr(optimizer, "optimizer", optimizer).add_param_group({"params": [decay], "weight_decay": 0.0})
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Give θ the weights' schedule, with a peak of its own."""
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        group = self._decay_group()
        if self._user_sets_decay_rate or not self.learns_decay or group is None:
            return scheduler
        index = [other is group for other in self.optimizer.param_groups].index(True)
        factor = scheduler.lr_lambdas[index] if isinstance(scheduler, LambdaLR) else lambda step: 1.0
        rate = self._plan_decay(group, schedule_sum=sum(map(factor, range(num_training_steps))))
        group.update(initial_lr=rate, lr=rate * factor(0))
        if isinstance(scheduler, LambdaLR):
            scheduler.base_lrs[index] = rate
        return scheduler

    def _plan_decay(self, group: dict[str, Any], schedule_sum: float) -> float:
        """Set up θ's group, and return its peak rate. A resumed run gets the group back from its checkpoint."""
        is_new = self._is_new()
        weights_rate = self.optimizer.defaults.get("lr") or self.args.learning_rate
        if not self._has_our_recipe() and (is_new or self.decay_learning_rate):
            return self.decay_learning_rate or weights_rate  # as the paper does it
        group["clipped_apart"] = True  # This also marks the group as planned. Checkpoints store it by this name.
        if "betas" in group and len(group["betas"]) == 2:
            group.update(decay_schedule.adam_settings(heads=self._raw_decay().numel()))
        if self.decay_learning_rate:
            return self.decay_learning_rate
        if is_new:
            return decay_schedule.new_model_rate(weights_rate, schedule_sum)
        group["paced"] = True
        return decay_schedule.FASTEST_RATE

    def _decay_plan(self) -> dict[str, Any]:
        """θ's group, if `_plan_decay` set it up. It is found by its mark, since FSDP swaps θ during a forward pass."""
        groups = [] if self.optimizer is None else self.optimizer.param_groups
        return next((group for group in groups if group.get("clipped_apart")), {})

    def _clip_grad_norm(self, model: Any) -> Any:
        """Leave θ out. The penalty's gradient can be a thousand times the weights', which would be scaled away."""
        if not self._decay_plan() or self._flattens_weights():
            return super()._clip_grad_norm(model)
        decay = self._raw_decay()
        weights = [weight for weight in model.parameters() if weight is not decay]
        norm = self.accelerator.clip_grad_norm_(weights, self.args.max_grad_norm)
        if "betas" not in self._decay_plan():  # Adam bounds its own steps, and SGD does not
            torch.nn.utils.clip_grad_norm_(decay, self.args.max_grad_norm)
        return norm

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        targets = [{"labels": b["labels"], "shift_labels": _targets(b)} if "labels" in b else b for b in batch_samples]
        return super()._get_num_items_in_batch(targets, device)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if inputs.get("labels") is None:
            raise InputError("The batch has no labels. Use DataCollatorForLanguageModeling(tokenizer, mlm=False).")
        tokens = (_targets(inputs) != IGNORED).sum(1)
        skip_logits = self._loss_only or not return_outputs
        inputs = {**inputs, "use_cache": False, "output_loss_terms": True, "skip_logits": skip_logits}
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)

        cost = outputs["precision_cost"].mean()
        penalty = self.penalty_weight * cost
        if self._decay_plan().get("paced"):
            penalty = decay_schedule.paced(penalty)
        if model.training and (num_items_in_batch is not None or self.compute_loss_func is not None):
            # The cross-entropy is already this batch's share of the step, and Trainer will not divide again.
            penalty = penalty / getattr(self, "current_gradient_accumulation_steps", 1)
        if outputs.get("token_losses") is not None:
            sums = outputs["token_losses"].detach().sum(1)
            tokens = tokens.to(sums)
            cost = cost.detach().to(sums)
            self._row_totals = torch.stack([sums, tokens, cost.expand_as(sums)], 1)
            if model.training:
                self._terms.append(torch.stack([sums.sum(), tokens.sum(), cost]))
        return (loss + penalty, outputs) if return_outputs else loss + penalty

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._terms:
            terms = self.accelerator.gather(torch.stack(self._terms))
            self._terms = []
            logs.update(self._summarise(terms) | {"loss": logs["loss"]})
        super().log(logs, start_time)

    @torch.no_grad()
    def _summarise(self, rows: Tensor) -> dict[str, float]:
        total, tokens, cost = rows.cpu().double().sum(0).tolist()
        cross_entropy = total / max(tokens, 1)
        cost /= len(rows)
        raw = self._raw_decay()
        decay = decay_from_raw(raw.full_tensor() if hasattr(raw, "full_tensor") else raw)  # FSDP's shards
        metrics = {
            "loss": cross_entropy + self.penalty_weight * cost,
            "cross_entropy": cross_entropy,
            "perplexity": math.exp(min(cross_entropy, 700)),
        }
        if memory_kind(self.model.config) not in ("noisy", "none"):  # The others have no θ.
            return metrics
        return metrics | {
            "precision_cost": cost,
            "decay_mean": decay.mean().item(),
            "decay_min": decay.min().item(),
            "decay_max": decay.max().item(),
        }


def _targets(batch: Any) -> Tensor:
    if "shift_labels" in batch:
        return batch["shift_labels"]
    return next_token_targets(batch["labels"], batch.get("attention_mask"))
