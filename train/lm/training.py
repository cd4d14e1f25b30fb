"""Training a language model with a limited memory from raw text."""

import math
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, SchedulerType, TrainingArguments, set_seed

from ...common.limiting import Limiter, calibration_passage
from ...common.loading import Model, Tokenizer, check_vocabulary
from ...common.messages import log
from ...common.options import takes_keywords
from ...common.variants import Variant
from ...configuration import CONVERTED_FORGETTING, MemoryConfig, WMGPT2Config
from ...errors import as_input_error
from ...memory import abilities, memory_kind
from ...modeling_wmgpt2 import WMGPT2ForCausalLM
from ..arguments import training_arguments
from ..processes import on_main_process, start_processes
from ..publish.card import latest_evaluation
from ..recipe import Start
from ..results import Metrics, RunResults
from ..run import run
from ..run_folder import RunFolder
from ..sources import Sources
from ..trainer import CogformersTrainer
from .corpus import collate_blocks, separator_token
from .data import LMData
from .learned import failure, measure_learning, summary
from .options import LMOptions
from .recipe import LMRecipe, resolve
from .trainer import WMTrainer

GPT2_VOCAB_SIZE = 50_257
PAPER_VOCAB_SIZE = 50_304  # the same, padded to a multiple of 64
OPTIMISER = {"adam_beta2": 0.95, "weight_decay": 0.1}
COSINE_SCHEDULE = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
COOLDOWN = 0.6  # the share of the run over which our schedule falls to 0


@takes_keywords(LMOptions)
def train_lm(data: Sources, output: str | Path, validation: Sources = (), *, options: LMOptions) -> Metrics:
    """Train a model on text files, folders, tables or a Hub data set, save it in `output`, and return its metrics.

    The same call resumes an interrupted run.
    """
    recipe = resolve(options)
    start_processes(recipe)
    results = fit(LMData(data, validation, recipe), output, recipe)
    for line in summary(results.validation, frozen=options.decay_learning_rate == 0, context=recipe.context):
        log.info("%s", line)
    problem = failure(results.validation)
    if problem:
        log.warning("Warning: %s", problem)
    return results.flat()


def fit(data: LMData, output: str | Path, recipe: LMRecipe, cache: Path | None = None) -> RunResults:
    """One run. Runs on the same data may share a `cache` of its tokenised form."""
    return run(output, recipe, data.identity, partial(_make_trainer, data, recipe, cache), partial(_measure, recipe))


def _measure(recipe: LMRecipe, trainer: CogformersTrainer, saved: Path) -> RunResults:
    metrics = dict(latest_evaluation(trainer))
    is_stale = metrics.pop("step", None) != trainer.state.global_step or trainer.args.load_best_model_at_end
    results = RunResults.from_flat(trainer.evaluate() if is_stale else metrics)
    results.validation |= on_main_process(
        lambda: measure_learning(saved, recipe.start, trainer.train_dataset, trainer.eval_dataset, recipe.device)
    )
    return results


def _make_trainer(data: LMData, recipe: LMRecipe, cache: Path | None, folder: RunFolder) -> WMTrainer:
    options = recipe.options
    tokenizer, train, validation = data.prepare(cache or folder.scratch / "data")
    set_seed(options.seed)
    with as_input_error():
        model = make_model(recipe, tokenizer)
    if not abilities(model.config).is_trainable:
        options.refuse(["decay_learning_rate"], "to a model without the noisy memory")
    _match(model, tokenizer)

    device_tokens = 8192 if recipe.device.type == "cuda" else 2048
    args = training_arguments(
        recipe,
        recipe.schedule,
        folder,
        examples=len(train),
        device_batch=device_tokens // recipe.context,
        evaluations=5,
        defaults=OPTIMISER if "lr_scheduler_type" in recipe.arguments else OPTIMISER | COSINE_SCHEDULE,
    )
    if recipe.cools_down:
        _hold_then_cool_down(args, len(train))
    log.info("Training %s parameters on %s blocks.", f"{model.num_parameters():,}", f"{len(train):,}")
    return WMTrainer(
        model,
        args,
        collate_blocks,
        train,
        validation,
        tokenizer,
        decay_learning_rate=options.decay_learning_rate,
        muon=recipe.may_take_muon,
    )


def make_model(recipe: LMRecipe, tokenizer: Tokenizer) -> Model:
    model = _new_model(recipe, tokenizer) if recipe.start is None else _starting_model(recipe, recipe.start, tokenizer)
    if abilities(model.config).needs_calibration and not model.is_calibrated():
        model.calibrate_memory(*calibration_passage(model, tokenizer))
    return model


def _new_model(recipe: LMRecipe, tokenizer: Tokenizer) -> Model:
    is_papers_vocabulary = recipe.options.preset == "paper" and len(tokenizer) == GPT2_VOCAB_SIZE
    vocabulary = {
        "vocab_size": PAPER_VOCAB_SIZE if is_papers_vocabulary else len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return WMGPT2ForCausalLM(WMGPT2Config(**vocabulary | recipe.model_fields))


def _starting_model(recipe: LMRecipe, start: Start, tokenizer: Tokenizer) -> Model:
    fields = recipe.model_fields
    limit = recipe.limit
    if start.config.model_type == "gpt2" and limit is None:
        return WMGPT2ForCausalLM.from_gpt2(start.name, revision=start.revision, **fields)

    if isinstance(start.config, MemoryConfig):
        # A change of the memory's kind needs other buffers than the checkpoint has, so those fields come after loading.
        memory = {name: value for name, value in fields.items() if name in MemoryConfig.own_fields()}
        model = start.model(AutoModelForCausalLM, **{name: fields[name] for name in fields.keys() - memory.keys()})
        fields = memory
    else:
        model = start.model(AutoModelForCausalLM)
        limit = limit or Variant("", memory="noisy")
    becomes_noisy = limit is not None and limit.memory == "noisy" and memory_kind(model.config) != "noisy"
    if becomes_noisy and limit is not None and limit.decay is None:  # It starts unharmed, and the penalty raises θ.
        fields = {"initial_decay": CONVERTED_FORGETTING / recipe.context} | fields
    return Limiter(model, tokenizer).limited(limit or Variant(""), **fields)


def _match(model: Model, tokenizer: Tokenizer) -> None:
    """Set what a pipeline needs the two to agree on."""
    check_vocabulary(len(tokenizer), model.config.get_text_config().vocab_size)
    tokenizer.model_max_length = model.config.max_positions
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(separator_token(tokenizer))
    model.config.pad_token_id = tokenizer.pad_token_id
    model.generation_config.pad_token_id = tokenizer.pad_token_id


def _hold_then_cool_down(args: TrainingArguments, blocks: int) -> None:
    """Set our schedule, which must be told the run's length as the final arguments make it."""
    steps = args.max_steps
    if steps <= 0:
        blocks_a_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        steps = math.ceil(args.num_train_epochs * math.ceil(blocks / blocks_a_step))
    cooldown = min(round(COOLDOWN * steps), steps - args.get_warmup_steps(steps))
    args.lr_scheduler_type = SchedulerType.WARMUP_STABLE_DECAY
    args.lr_scheduler_kwargs = {"num_decay_steps": max(cooldown, 0), "decay_type": "linear"}
