"""The code that a checkpoint carries, which must work unchanged for years."""

import re

import pytest
from support import TESTS, tiny_classifier, tiny_lm, tiny_wrapped

SHARED = {"configuration.py", "fast_ops.py", "modeling_common.py"}
WITH_A_MEMORY = {*SHARED, "memory.py", "noisy_attention.py", "noisy_attention_triton.py"}
CARRIED = {
    tiny_lm: {*WITH_A_MEMORY, "modeling_wmgpt2.py"},
    tiny_wrapped: {*WITH_A_MEMORY, "modeling_limited.py"},
    tiny_classifier: {*SHARED, "modeling_tca.py", "modeling_tca_layers.py", "modeling_tca_encoder.py"},
}
ALL_CARRIED = set().union(*CARRIED.values())


@pytest.mark.parametrize("make", CARRIED)
def test_a_checkpoint_carries_these_files(tmp_path, make):
    make().save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.glob("*.py")} == CARRIED[make]


def test_the_root_holds_nothing_else():
    assert {path.name for path in TESTS.parent.glob("*.py")} == ALL_CARRIED | {
        "errors.py",
        "__init__.py",
        "__main__.py",
    }


@pytest.mark.parametrize("name", sorted(ALL_CARRIED))
def test_they_call_no_private_operator(name):
    assert not re.findall(r"torch\.(?:ops|_)[\w.]+", (TESTS.parent / name).read_text(encoding="utf-8"))
