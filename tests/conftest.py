import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and so do the processes that they start
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpora():
    """Public corpora, which the repository does not hold. CONTRIBUTING.md says how to lay them out."""
    folder = Path(os.environ.get("COGFORMERS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public corpora")
    return folder


@pytest.fixture(scope="session")
def lm_folder(tmp_path_factory):
    """A small WMGPT2 with a tokenizer, trained for a moment."""
    from support import LM_OPTIONS, prose

    from cogformers.train import train_lm

    root = tmp_path_factory.mktemp("lm")
    (root / "corpus.txt").write_text(prose(), encoding="utf-8")
    train_lm(root / "corpus.txt", root / "model", **LM_OPTIONS | {"max_steps": 30})
    return root / "model"


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    from support import CLASSIFIER_OPTIONS, reviews

    from cogformers.train import train_classifier

    folder = tmp_path_factory.mktemp("classifier") / "model"
    train_classifier(reviews(120), folder, **CLASSIFIER_OPTIONS | {"max_steps": 60, "learning_rate": 3e-3})
    return folder


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory, classifier_folder):
    """A small BERT with random weights and a tokenizer."""
    from support import random_encoder
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    random_encoder().save_pretrained(folder)
    AutoTokenizer.from_pretrained(classifier_folder).save_pretrained(folder)
    return folder
