import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import python
from torch.testing import assert_close

from cogformers.memory import Exponential
from cogformers.modeling_common import Layout
from cogformers.noisy_attention import blocked_attention, noisy_attention, reference_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def case(batch, queries, keys, width, decays, padding, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(queries + keys)
    shapes = [(batch, length, len(decays), width) for length in (queries, keys, keys, queries, queries)]
    tensors = [torch.randn(shape, generator=generator).to(device, dtype).transpose(1, 2) for shape in shapes]
    index, cut = torch.arange(keys), torch.randint(keys, (batch, 1), generator=generator)
    holes = torch.rand(batch, keys, generator=generator) < 0.6
    mask = {"none": None, "left": index >= cut, "right": index <= cut, "holes": holes}[padding]
    layout = None if mask is None else Layout(mask.long().to(device), mask.cumsum(1).to(device))
    return tensors, torch.tensor(decays, dtype=torch.promote_types(dtype, torch.float32), device=device), layout


def outputs(attention, tensors, decay, layout):
    """The output, and the gradients of q, k, v and θ."""
    q, k, v, decay = inputs = [tensor.detach().requires_grad_() for tensor in (*tensors[:3], decay)]
    z = attention(q, k, v, tensors[3], Exponential(1e4, 1e-4).tables(decay, k.shape[2]), q.shape[-1] ** -0.5, layout)
    return [z, *torch.autograd.grad(z, inputs, tensors[4])]


def assert_near_reference(attention, tensors, decay, layout, tolerance):
    expected = outputs(reference_attention, [tensor.double() for tensor in tensors], decay.double(), layout)
    for name, ours, exact in zip("zqkvθ", outputs(attention, tensors, decay, layout), expected, strict=True):
        assert (ours - exact).norm() <= tolerance * (exact.norm() + 1), name


def test_reference_is_the_equations_one_query_at_a_time():
    (q, k, v, noise, _), decay, _ = case(1, 9, 9, 4, [0.3, 2.0], "none")
    z = reference_attention(q, k, v, noise, Exponential(1e4, 1e-4).tables(decay, k.shape[2]), 0.5)
    for head in range(2):
        for query in range(9):
            scores = [math.exp(q[0, head, query] @ k[0, head, key] / 2) for key in range(query + 1)]
            a = [score / sum(scores) for score in scores]
            variance = sum(w**2 / (1e4 * math.exp(-decay[head] * (query - key)) + 1e-4) for key, w in enumerate(a))
            mean = sum(w * v[0, head, key] for key, w in enumerate(a))
            assert_close(z[0, head, query], mean + math.sqrt(variance) * noise[0, head, query])


@given(
    batch=st.integers(1, 3),
    queries=st.sampled_from([1, 2, 7, 63, 64, 65, 131]),
    cached=st.sampled_from([0, 0, 1, 70, 450]),
    width=st.sampled_from([1, 5, 16]),
    decays=st.lists(st.sampled_from([1e-4, 0.01, 0.3, 1.313, 6.2, 50.0]), min_size=1, max_size=3),
    padding=st.sampled_from(["none", "none", "left", "right", "holes"]),
)
def test_fast_attention_equals_the_reference_in_float64(batch, queries, cached, width, decays, padding):
    inputs = case(batch, queries, queries + cached, width, decays, padding)
    assert_close(outputs(noisy_attention, *inputs), outputs(reference_attention, *inputs), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_blocked_attention_in_half_precision(dtype, tolerance):
    assert_near_reference(blocked_attention, *case(2, 300, 300, 16, [0.05, 1.3], "none", dtype, DEVICE), tolerance)


def test_nothing_kept_for_the_backward_pass_is_quadratic():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        outputs(noisy_attention, *case(1, 700, 700, 4, [0.1], "left"))
    assert max(sizes) == 700 * 4


@pytest.mark.parametrize(
    ("queries", "keys", "width", "padding"),
    [
        (200, 200, 32, "none"),
        (130, 130, 64, "left"),
        (70, 70, 128, "right"),
        (67, 150, 48, "holes"),
        (1, 197, 64, "none"),
        (66, 261, 80, "none"),
        (1, 1, 32, "none"),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float16, 0.005), (torch.bfloat16, 0.03)]
)
def test_kernel_equals_the_reference(queries, keys, width, padding, dtype, tolerance):
    pytest.importorskip("triton")
    from cogformers.noisy_attention_triton import fused_attention

    if dtype == (torch.bfloat16 if DEVICE == "cpu" else torch.float32):
        pytest.skip("Triton's interpreter has no bf16, and a GPU runs the kernel in half precision only")
    inputs = case(2, queries, keys, width, [1e-4, 0.12, 1.3, 50.0], padding, dtype, DEVICE)
    assert_near_reference(fused_attention, *inputs, tolerance)


def test_kernel_runs_inside_a_compiled_function():
    pytest.importorskip("triton")
    from cogformers.noisy_attention_triton import fused_attention

    compiled = torch.compile(lambda q, *others: fused_attention(q * 1, *others), backend="aot_eager")
    assert_near_reference(compiled, *case(1, 9, 9, 32, [0.3], "none", torch.float16, DEVICE), 0.005)


def test_the_blocked_path_serves_where_triton_cannot_build(monkeypatch):
    pytest.importorskip("triton")
    calls = []

    def no_compiler(*inputs):
        calls.append(inputs)
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("cogformers.noisy_attention_triton.fused_attention", no_compiler)
    monkeypatch.setattr("cogformers.noisy_attention._suits_kernel", lambda q: True)
    monkeypatch.setattr("cogformers.noisy_attention._Kernel.may_work", True)
    monkeypatch.setattr("cogformers.noisy_attention._Kernel.has_run", False)
    for _ in range(2):
        assert_near_reference(noisy_attention, *case(1, 9, 9, 32, [0.3], "none", torch.float32, "cpu"), 2e-4)
    assert len(calls) == 1


COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
from cogformers import noisy_attention_triton as module
kernels = {"forward": module._forward, "queries": module._backward_queries, "keys": module._backward_keys}
for tiles, kernel in kernels.items():
    options = dict(module.TILES[tiles])
    constants = {"HEADS": 12, "WIDTH": 64, "M": options.pop("M"), "N": options.pop("N"), "Layout": None}
    def kind(name):
        if name in constants: return "constexpr"
        if name in ("Decay", "Rows", "DRows", "DDecay"): return "*fp32"
        return "*bf16" if name[0].isupper() else "fp32" if name in ("scale", "base", "floor") else "i32"
    source = triton.compiler.ASTSource(kernel, {name: kind(name) for name in kernel.arg_names}, constants)
    print(len(triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options).asm["cubin"]))
"""


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernel_compiles(architecture, tmp_path):
    pytest.importorskip("triton")
    sizes = python("-c", COMPILE, architecture, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=tmp_path).stdout.split()
    assert len(sizes) == 3 and all(int(size) > 1000 for size in sizes)
