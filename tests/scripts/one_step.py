"""One step of plain SGD at rate 1, so that the change in each weight is its gradient. Under torchrun it saves it."""

import sys
from pathlib import Path

import torch
from transformers import TrainingArguments

from cogformers.train import TCATrainer, WMTrainer
from cogformers.train.lm.muon import MuonAdamW

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import tiny_classifier, tiny_lm


def rows(kind, count=8):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, 50, (count, 12), generator=generator)
    if kind == "classifier":
        return [{"input_ids": row[: 3 + index], "labels": index % 3} for index, row in enumerate(ids)]
    labels = ids.masked_fill(torch.arange(12) > 2 + torch.arange(count)[:, None], -100)  # rows of unequal weight
    return [{"input_ids": row, "labels": target} for row, target in zip(ids, labels, strict=True)]


def new_model(kind, **fields):
    torch.manual_seed(0)
    if kind == "classifier":
        return tiny_classifier()
    # No noise, but a real penalty.
    return tiny_lm(base_precision=1e14, precision_floor=1e14, precision_penalty=1e-12, **fields)


def one_step(kind, folder, batch, accumulation=1):
    """The gradients, and the metrics on 7 rows, which no even batch divides."""
    model = new_model(kind)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    args = TrainingArguments(
        folder,
        max_steps=1,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch // 2,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=1,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
    )
    extra = {"decay_learning_rate": 1} if kind == "lm" else {}
    trainer = (WMTrainer if kind == "lm" else TCATrainer)(model, args, train_dataset=rows(kind), **extra)
    trainer.train()
    metrics = {k: v for k, v in trainer.evaluate(rows(kind, 7)).items() if not k.endswith(("time", "second", "epoch"))}
    return {name: before[name] - weight.detach() for name, weight in model.named_parameters()}, metrics


def muon_weights(folder, batch):
    """The weights after three steps of the default recipe."""
    model = new_model("lm", recipe="ours")
    settings = {"max_steps": 3, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "save_strategy": "no", "use_cpu": True}
    args = TrainingArguments(folder, per_device_train_batch_size=batch, **settings)
    WMTrainer(model, args, train_dataset=rows("lm")).train()
    return model.state_dict()


def after_a_muon_step(model):
    model.learn_decay()
    MuonAdamW(model, [], lr=0.01, betas=(0.9, 0.95), eps=1e-8, weight_decay=0).step()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return {name: w.full_tensor() if hasattr(w, "full_tensor") else w for name, w in weights.items()}


def sharded_step():
    """The language model's gradients under FSDP, with half of the rows in each process, and then its weights."""
    from torch.distributed.fsdp import fully_shard

    model, mesh = new_model("lm"), torch.distributed.init_device_mesh("cpu", (2,))
    model.learn_decay()
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    batch = torch.utils.data.default_collate(rows("lm"))
    tokens = (batch["labels"][:, 1:] != -100).sum()
    half = {name: value[mesh.get_rank() :: 2] for name, value in batch.items()}
    output = model(**half, num_items_in_batch=tokens, skip_logits=True, output_loss_terms=True)
    (2 * output.loss + model.config.precision_penalty * output.precision_cost).backward()
    return {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}, after_a_muon_step(model)


if __name__ == "__main__":
    results = {kind: one_step(kind, sys.argv[1], 4) for kind in ("lm", "classifier")}
    results["noise"] = torch.randn(4)  # drawn after the trainer has seeded this process
    results["muon"] = muon_weights(sys.argv[1], 4)
    results["fsdp"], results["fsdp_muon"] = sharded_step()
    torch.save(results, Path(sys.argv[1], f"rank-{torch.distributed.get_rank()}.pt"))
    torch.distributed.destroy_process_group()
