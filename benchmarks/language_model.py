"""WMGPT2 against the literal equations and stock GPT-2: attention, a training step, and generation."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from harness import BF16, DEVICE, Case, Job, Side
from torch.nn import functional as F
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, pipeline

from cogformers import WMGPT2Config, WMGPT2ForCausalLM, fast_ops
from cogformers import noisy_attention as attention_module
from cogformers.memory import Exponential
from cogformers.noisy_attention import noisy_attention, reference_attention

GPU = DEVICE.type == "cuda"
GPT2 = "openai-community/gpt2"
REPEATS = 20 if GPU else 2  # of attention in one job
DTYPE = torch.bfloat16 if BF16 else torch.float32
STEPS = 5 if GPU else 1
TINY_BLOCKS = 640


def _attention(kind: str, batch: int, length: int, decay: float) -> Job:
    """Forward and backward, with the noise drawn inside the timing."""
    q, k, v, dz = (torch.randn(batch, length, 12, 64, device=DEVICE).to(DTYPE).transpose(1, 2) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, torch.full([12], decay, device=DEVICE))]

    def job() -> None:
        for _ in range(REPEATS):
            if kind == "fused":
                z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            else:
                noise = torch.randn_like(q, dtype=q.dtype if GPU else torch.float32)
                attend = noisy_attention if kind == "ours" else reference_attention
                z = attend(q, k, v, noise, Exponential(1e4, 1e-4).tables(inputs[3], length), 0.125)
            torch.autograd.grad(z, inputs, dz, allow_unused=True)

    return job


def attention() -> Iterator[Case]:
    shapes = [(256, 512, 1.313), (32, 2048, 1.313), (32, 2048, 0.01)] if GPU else [(2, 1024, 1.313), (1, 4096, 1.313)]
    for batch, length, decay in shapes:
        side = partial(partial, _attention, batch=batch, length=length, decay=decay)
        peers: dict[str, Side] = {"noise-free `scaled_dot_product_attention`": side("fused")}
        if length == 1024:
            peers["literal equations"] = side("literal")
        name = f"attention, {batch} × {length:,}, θ = {decay}"
        yield Case(name, REPEATS * batch * length, "tokens", side("ours"), peers, warm_up=2, rounds=7)


def _step(kind: str, batch: int, length: int, compiled: bool = False) -> Job:
    """Forward, backward, clipping and fused AdamW at the paper's shape."""
    ids = torch.randint(50257, (batch, length), device=DEVICE)
    model: Any
    if kind == "stock":
        model = GPT2LMHeadModel(GPT2Config(n_positions=length, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)).to(DEVICE)
    else:
        model = WMGPT2ForCausalLM(WMGPT2Config(n_positions=length, bias=False, recipe="paper")).to(DEVICE)
        model.learn_decay()
    if kind == "literal":
        attention_module.noisy_attention = reference_attention
        fast_ops._trains_in_bf16_on_cpu = lambda x: False
    forward = torch.compile(model) if compiled and kind != "ours" else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def plain_backward() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=BF16):
            loss = forward(ids, labels=ids, use_cache=False).loss
        (loss if kind == "stock" else loss + 0.01 * model.precision_cost()).backward()

    backward: Job = plain_backward
    if kind == "ours":
        from cogformers.train import WMTrainer

        args = TrainingArguments(tempfile.gettempdir(), bf16=BF16, use_cpu=not GPU, torch_compile=compiled)
        trainer = WMTrainer(model, args)
        trainer.current_gradient_accumulation_steps = 1
        backward = partial(trainer.training_step, trainer.accelerator.prepare(model), {"input_ids": ids, "labels": ids})

    def job() -> None:
        for _ in range(STEPS):
            backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return job


def _products(tokens: int, length: int) -> Job:
    """As many operations as a step's matrix products, in the shape that runs fastest: the hardware's limit."""
    operations = tokens * (6 * (12 * 12 * 768**2 + 50257 * 768) + 12 * 6 * length * 768)
    x, weight = (torch.randn(rows, 768, device=DEVICE).to(DTYPE) for rows in (tokens, 3072))
    count = round(STEPS * operations / (2 * tokens * 768 * 3072))
    return lambda: sum((x @ weight.T).ndim for _ in range(count))


def training_step() -> Iterator[Case]:
    """On a CPU, a long run compiles, and a short one does not. Only compiled peers meet the long one."""
    tokens = 16384 if GPU else 2048
    for length in (512, 2048):
        side = partial(partial, _step, batch=tokens // length, length=length)
        name = f"training step, {tokens // length} × {length:,}"
        stock: dict[str, Side] = {"stock noise-free GPT-2": side("stock")}
        others: dict[str, Side] = {"its matrix products alone": partial(_products, tokens, length)}
        if length == 2048 or not GPU:
            others["literal equations, compiled"] = side("literal", compiled=True)
        yield Case(name, STEPS * tokens, "tokens", side("ours"), stock | others if GPU else stock, warm_up=2)
        if not GPU:
            yield Case(f"{name}, long run", tokens, "tokens", side("ours", compiled=True), others, warm_up=2, rounds=5)


def _tiny_run(ours: bool) -> Job:
    """Each side's own trainer and default optimiser, at the shape of the `tiny` preset."""
    from cogformers.train import WMTrainer

    shape: Any = {"n_layer": 2, "n_head": 4, "n_embd": 128, "n_positions": 128, "vocab_size": 4096}
    no_dropout: Any = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = WMGPT2ForCausalLM(WMGPT2Config(**shape)) if ours else GPT2LMHeadModel(GPT2Config(**shape, **no_dropout))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (TINY_BLOCKS, 128))]
    options = {"num_train_epochs": 1, "per_device_train_batch_size": 16, "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(tempfile.gettempdir(), bf16=BF16, use_cpu=not GPU, **options)
    return lambda: (WMTrainer if ours else Trainer)(model, args, train_dataset=rows).train()


def trainer() -> Iterator[Case]:
    peers: dict[str, Side] = {"GPT-2 on the stock `Trainer`": partial(_tiny_run, False)}
    yield Case("`WMTrainer`, `tiny`", TINY_BLOCKS * 128, "tokens", partial(_tiny_run, True), peers)


def _first_step(trainer_name: str) -> Job:
    """`torch_compile=True` at the paper's shape, with nothing in the compiler's cache."""
    from cogformers.train import WMTrainer

    folder = tempfile.TemporaryDirectory()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder.name
    model = WMGPT2ForCausalLM(WMGPT2Config(n_positions=512, bias=False, recipe="paper"))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50257, (4, 512))]
    options = {"max_steps": 1, "per_device_train_batch_size": 4, "save_strategy": "no", "torch_compile": True}

    def job() -> None:
        args = TrainingArguments(folder.name, bf16=BF16, use_cpu=not GPU, **options)
        (WMTrainer if trainer_name == "WMTrainer" else Trainer)(model, args, train_dataset=rows).train()

    return job


def compiling() -> Iterator[Case]:
    peers: dict[str, Side] = {"the whole model, in the stock `Trainer`": partial(_first_step, "Trainer")}
    yield Case("a first step with `torch_compile`", 1, "steps", partial(_first_step, "WMTrainer"), peers, 0, 1)


def _generate(ours: bool, batch: int, through_pipeline: bool) -> Job:
    model = (WMGPT2ForCausalLM.from_gpt2(GPT2) if ours else GPT2LMHeadModel.from_pretrained(GPT2)).to(DEVICE)
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "pad_token_id": 50256}
    if through_pipeline:
        return partial(
            pipeline("text-generation", model, tokenizer=GPT2), ["The old man the boats and"] * batch, **options
        )
    ids = torch.randint(50000, (batch, 16), device=DEVICE)
    return partial(model.generate, ids, attention_mask=torch.ones_like(ids), **options)


def _forward(ours: bool, batch: int, length: int) -> Job:
    model = (WMGPT2ForCausalLM.from_gpt2(GPT2) if ours else GPT2LMHeadModel.from_pretrained(GPT2)).to(DEVICE)
    return partial(torch.no_grad()(model), torch.randint(50000, (batch, length), device=DEVICE))


def forward() -> Iterator[Case]:
    for batch, length in ((1, 12), (2, 512)):
        ours, peer = (partial(_forward, side, batch, length) for side in (True, False))
        yield Case(
            f"a forward pass, {batch} × {length}", batch * length, "tokens", ours, {"stock GPT-2": peer}, rounds=5
        )


def generation() -> Iterator[Case]:
    for name, batch, piped in (
        ("`generate`", 1, False),
        ("`generate`", 32, False),
        ("text-generation pipeline", 1, True),
    ):
        ours, peer = (partial(_generate, side, batch, piped) for side in (True, False))
        yield Case(f"{name}, batch {batch}", 32 * batch, "tokens", ours, {"stock GPT-2": peer})
