"""Someone without cogformers loads each repository named, uses it, fine-tunes it and saves it again."""

import sys

for package in ("cogformers", "datasets", "evaluate", "triton"):
    sys.modules[package] = None

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers import AutoModel, AutoTokenizer, Trainer, TrainingArguments, pipeline  # noqa: E402

remote = {"trust_remote_code": True}
for number, name in enumerate(sys.argv[1:]):
    backbone, tokenizer = AutoModel.from_pretrained(name, **remote), AutoTokenizer.from_pretrained(name, **remote)
    assert type(backbone).__module__.startswith("transformers_modules")
    ids = tokenizer("the film was great", return_tensors="pt").input_ids
    assert backbone(ids).last_hidden_state.isfinite().all()

    if backbone.config.model_type != "tca":
        model, labels = transformers.AutoModelForCausalLM.from_pretrained(name, **remote), ids[0]
        (text,) = pipeline("text-generation", name, **remote)("the film", max_new_tokens=4)
        assert text["generated_text"].startswith("the film")
        model.config.memory_noise = False
        assert model.generate(ids, max_new_tokens=9).equal(model.generate(ids, max_new_tokens=9, use_cache=False))
        model.config.memory_noise = True
    else:
        model, labels = transformers.AutoModelForSequenceClassification.from_pretrained(name, **remote), 1
        assert pipeline("text-classification", name, **remote)("great")[0]["label"] in ("good", "bad")
        assert len(pipeline("feature-extraction", name, **remote)("great")[0][0]) == model.config.hidden_size

    before = {key: value.clone() for key, value in model.state_dict().items()}
    args = TrainingArguments(
        "unused", max_steps=2, learning_rate=0.01, weight_decay=0.1, save_strategy="no", use_cpu=True
    )
    trainer = Trainer(model, args, train_dataset=[{"input_ids": ids[0], "labels": labels}] * 4)
    trainer.train()
    trainer.save_model(f"again-{number}")
    again = type(model).from_pretrained(f"again-{number}").state_dict()
    fixed = [key for key in before if torch.equal(again[key], before[key])]
    names = {key.split(".")[-1] for key in fixed} - {"value_mean", "value_variance"}
    assert names in ({"raw_decay"}, {"idf", "fixed_budgets"}), fixed
    assert AutoModel.from_pretrained(f"again-{number}", **remote)(ids).last_hidden_state.isfinite().all()
print(transformers.__version__)
